"""A random program as a tree, which `spelling` turns into text and `oracle` evaluates.

All nodes have one class, so that `shrinking` can rewrite any of them alike:

    op          args                                data
    literal                                         the number
    name                                            an index, a size or an attribute
    whole                                           the index that stands for a `:`
    read        the subscripts                      the tensor's name
    ??          a read, its default
    cast        the operand                         the type
    where, +, sin, ...  the operands
    spelled     the operands                        a `Spelling`
    range       none, or the two bounds             the index
    reduce      ranges, the term, perhaps a rank    a `Reducer`

    define      the value                           a `Tensor`
    scatter     updates                             a `Tensor`, and "+=", "max=" or "min="
    update      ranges, subscripts, value, guard
    scan        a block, the condition to stop      the index, and whether it is reversed
    if          the condition, two blocks
    call        an op, the arguments                the results, and the indices of their slices
    op          a block, its `grad` block           a `Signature`
    list        the statements of a block, or the ranges or subscripts above

An index is named after its size: `j` and `j2` both run up to `J`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {
    "bool": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **{f"c{8 * n}": np.dtype(f"c{n}") for n in (8, 16)},
    **{f"{sign}{8 * n}": np.dtype(f"{sign}{n}") for sign in "iu" for n in (1, 2, 4, 8)},
}
KINDS = ("bool", "int", "u64", "weak", "float", "complex")
"""Of values. Arithmetic gives the later of its operands' kinds. "weak" is a float of no tensor."""
FLOATS = KINDS[3:]
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
WRAPS = '(mode == "wrap")'
"""A name for the one test of the string attribute."""
_CONDITIONS = (*COMPARISONS, "and", "or", "not", "isnan", "isinf", "isfinite")


def _operator(op, reflected=False):
    return lambda a, b: apply(op, b, a) if reflected else apply(op, a, b)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    op: str
    kind: str
    args: tuple = ()
    data: Any = None

    __add__, __sub__, __mul__, __truediv__ = map(_operator, "+-*/")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, True) for op in "+-*/")
    __floordiv__, __mod__, __pow__ = map(_operator, ("//", "%", "**"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, COMPARISONS[:4])
    __and__, __or__ = map(_operator, ("and", "or"))

    def __neg__(self):
        return apply("neg", self)

    def with_args(self, args):
        return Node(self.op, self.kind, tuple(args), self.data)

    def walk(self):
        """Itself and all below it, but not the inside of an op that it calls."""
        yield self
        for arg in self.args:
            yield from [arg] if arg.op == "op" else arg.walk()


class Tensor(NamedTuple):
    name: str
    kind: str
    axes: tuple
    """An index for each axis, which gives its size."""
    dtype: str | None = None
    """That of an input, or of a local with a `let`. "T" is the program's float type."""
    style: str = ""
    """How a definition is written: "implicit" leaves ranges out, and "packed" uses `*s`."""


class Reducer(NamedTuple):
    name: str
    implicit: bool = False
    """Whether to leave out the ranges that the compiler can infer."""
    dtype: str | None = None
    """What the term is cast to. It decides the `max` of no integers."""


class Signature(NamedTuple):
    name: str
    inputs: tuple
    outputs: tuple
    attributes: str | None = None
    """For an op of the standard library, the end of its call. Its block is then only its meaning."""


class Spelling(NamedTuple):
    """A form that means what a plainer tree does, such as a tuple's subscript or a call of a `fn`."""

    template: str
    meaning: Callable
    definition: str = ""


def lift(value):
    if isinstance(value, Node):
        return value
    if isinstance(value, str):
        kinds = {"flag": "bool", WRAPS: "bool", "scale": "weak"}
        return Node("name", kinds.get(value, "int"), (), value)
    return Node("literal", {bool: "bool", int: "int", float: "weak"}[type(value)], (), value)


def _widest(*args, least="bool"):
    return max([least, *(arg.kind for arg in args)], key=KINDS.index)


def apply(op, *args):
    args = tuple(map(lift, args))
    if op in _CONDITIONS:
        kind = "bool"
    elif op in ("where", "??"):
        kind = _widest(*args[-2:])
    else:
        kind = "complex" if op == "complex" else _widest(*args, least="int")
    if kind == "complex" and op in ("real", "imag", "abs", "angle"):
        kind = "float"
    kinds = {"popcount": "int", "bitcast": "int", "permuted": "int", "random_bits": "u64"}
    kinds |= dict.fromkeys(("uniform", "normal"), "weak")
    return Node(op, kinds.get(op, kind), args)


def where(condition, a, b):
    return apply("where", condition, a, b)


def kind_of(dtype):
    by_letter = {"i": "int", "u": "int", "c": "complex", "C": "complex"}
    return dtype if dtype in ("bool", "u64") else by_letter.get(dtype[0], "float")


def cast(dtype, value):
    return Node("cast", kind_of(dtype), (lift(value),), dtype)


def spelled(spelling, *args):
    args = tuple(map(lift, args))
    return Node("spelled", spelling.meaning(*args).kind, args, spelling)


def listed(*items):
    return Node("list", "list", tuple(map(lift, items)))


def size_of(index):
    return index[0].upper()


def read(tensor, *subscripts):
    """Without subscripts, at the tensor's own indices."""
    return Node("read", tensor.kind, tuple(map(lift, subscripts or tensor.axes)), tensor.name)


def ranged(index, *bounds):
    return Node("range", "range", tuple(map(lift, bounds)), index)


def reduce(name, ranges, term, *rank, implicit=False):
    ranges = listed(*(ranged(r) if isinstance(r, str) else r for r in ranges))
    kinds = dict.fromkeys(("argmax", "argmin", "first"), "int") | {"any": "bool", "all": "bool"}
    kind = kinds.get(name) or _widest(term, least="int")
    dtype = None
    if name in ("max", "min") and term.kind == "int":
        dtype, term = (term.data, term.args[0]) if term.op == "cast" else ("i64", term)
    return Node("reduce", kind, (ranges, term, *map(lift, rank)), Reducer(name, implicit, dtype))


def define(tensor, value):
    return Node("define", "statement", (value,), tensor)


def scan(index, statements, reverse=False, stop=False):
    return Node("scan", "statement", (listed(*statements), lift(stop)), (index, reverse))


def operator(signature, statements, rule=()):
    return Node("op", "op", (listed(*statements), listed(*rule)), signature)


def assigned(node):
    """The tensors that the statements in `node` write, by name."""
    found = []
    for each in node.walk():
        if each.op in ("define", "scatter"):
            found.append(each.data if each.op == "define" else each.data[0])
        elif each.op == "call":
            found += each.data[0]
    return {tensor.name: tensor for tensor in found}


def with_scopes(node, bound=frozenset()):
    """Each node, with the indices that are bound around it. An op that is called starts afresh."""
    bound = frozenset() if node.op == "op" else bound
    yield node, bound
    outer = bound
    if node.op in ("reduce", "update"):
        bound |= {each.data for each in node.args[0].args}
    elif node.op in ("define", "scan", "call"):
        own = node.data.axes if node.op == "define" else node.data[node.op == "call"]
        bound |= {own} if isinstance(own, str) else set(own)
    for n, arg in enumerate(node.args):
        is_rank = node.op == "reduce" and n == 2
        yield from with_scopes(arg, outer if is_rank else bound)


def names_read(node):
    return {each.data for each in node.walk() if each.op == "read"}


@dataclasses.dataclass(frozen=True)
class Program:
    """An op with the arguments of one call."""

    op: Node
    float_type: str
    sizes: dict
    attributes: dict
    arrays: dict
    """The values of the inputs by name. An optional one that is left out has none."""

    def dtype(self, name):
        """The type that `name` stands for. `short` is an attribute."""
        if name == "short":
            return self.attributes[name]
        paired = "c128" if self.float_type == "f64" else "c64"
        return {"T": self.float_type, "C": paired}.get(name, name)

    def numpy(self, name):
        return DTYPES[self.dtype(name)]

    def size(self, name):
        """`H` is a constant that the op computes."""
        return (self.sizes["I"] + 1) // 2 if name == "H" else self.sizes[name]

    def shape(self, axes):
        return tuple(self.size(size_of(index)) for index in axes)

    @property
    def inputs(self):
        """Those that it reads, and no others."""
        used = names_read(self.op)
        return [tensor for tensor in self.op.data.inputs if tensor.name in used]
