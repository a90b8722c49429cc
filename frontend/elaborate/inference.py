"""Infers the lengths of packs and the ranges of indices from the subscripts that use them.

    x: f32[2, 3, 4], w: f32[4]
    y[*b] = sum(x[*b, k] * w[k])   ->   *b < (2, 3) and k < 4

First each use is laid out: every subscript gets the axes that it covers, and a pack takes what the
others leave. An index then runs along the axes where it is the whole subscript, and these must have
equal extents. A subscript like `k + 1` says nothing about `k`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, Span, count
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import TensorValue
from einsmith.frontend.ir.nodes import ONE, Expr
from einsmith.frontend.sema import indices


@dataclass(frozen=True)
class Use:
    """A tensor with subscripts: a read, or the left side of a statement with a declared type."""

    name: str
    tensor: TensorValue
    subscripts: tuple[s.Node, ...]
    span: Span
    recurrent: bool = False


@dataclass(frozen=True)
class _Occurrence:
    """An index as a whole subscript, and the extents of the axes that it covers there."""

    use: Use
    span: Span
    extents: tuple[Expr, ...]
    guessed: bool


def uses_in(roots: Sequence[s.Node], scope: Scope) -> list[Use]:
    found = []
    for read in indices.subscripted(roots):
        assert isinstance(read.base, s.Name)
        name = read.base.text
        tensor = scope.recurrent[name].value if name in scope.recurrent else scope.names.get(name)
        if isinstance(tensor, TensorValue):
            found.append(Use(name, tensor, read.subscripts, read.span, name in scope.recurrent))
    return found


class Ranges:
    """What `uses` say about the indices that are about to be bound."""

    def __init__(self, uses: Sequence[Use], scope: Scope, lengths: dict[str, int]) -> None:
        """`lengths` holds those packs whose explicit range gave their length."""
        self.scope = scope
        self.lengths = dict(lengths)
        self.guessed: list[s.Binder] = []
        """The indices for which `extents` had only a guess. A scan's next pass may correct it."""
        self.layouts: dict[Use, list[int]] = {}
        guesses: dict[str, int] = {}
        # The first round trusts explicit lengths alone. The others also take a length from a pack
        # of the same name in another use. That is a guess, as two reducers may each bind the name.
        for known in (lengths, guesses, guesses):
            for use in uses:
                if use not in self.layouts and (layout := self._layout(use, known)) is not None:
                    self.layouts[use] = layout
                    for item, length in zip(use.subscripts, layout):
                        names = self._unbound(item.operand) if isinstance(item, s.Star) else []
                        self.lengths = dict.fromkeys(names, length) | self.lengths
                    guesses |= self.lengths
        self.unsolved = [use for use in uses if use not in self.layouts]

    def _unbound(self, node: s.Node) -> list[str]:
        return [name for name in _elementwise_names(node) if name not in self.scope]

    def _length(self, item: s.Node, known: dict[str, int]) -> int | None:
        if not isinstance(item, s.Star):
            return None if indices.is_pack(item) else 1
        names = list(_elementwise_names(item.operand))
        for name in names:
            if isinstance(value := self.scope.names.get(name), tuple):
                return len(value)
        return next((known[name] for name in names if name in known), None)

    def _layout(self, use: Use, known: dict[str, int]) -> list[int] | None:
        """How many axes each subscript of `use` covers."""
        lengths = [self._length(item, known) for item in use.subscripts]
        rank = len(use.tensor.shape)
        stars = [n for n, item in enumerate(use.subscripts) if indices.is_pack(item)]
        if lengths.count(None) > 1:
            if len(stars) != len(use.tensor.packs):
                return None
            for n, declared in zip(stars, use.tensor.packs):
                lengths[n] = declared if lengths[n] is None else lengths[n]
        given = sum(length or 0 for length in lengths)
        if given > rank or (given < rank and None not in lengths):
            raise wrong_rank(use, given, self.scope)
        return [rank - given if length is None else length for length in lengths]

    def _occurrences(self, name: str) -> Iterator[_Occurrence]:
        for use, layout in self.layouts.items():
            axis = 0
            guessed = self.scope.recurrent[use.name].guessed if use.recurrent else frozenset()
            for item, length in zip(use.subscripts, layout):
                if indices.bare_index(item) == name:
                    extents = use.tensor.shape[axis : axis + length]
                    yield _Occurrence(use, item.span, extents, bool(length) and axis in guessed)
                axis += length

    def extents(self, binder: s.Binder) -> tuple[Expr, ...]:
        """The extent of an index without an explicit range, or those of a pack."""
        seen = sorted(self._occurrences(binder.name), key=lambda occurrence: occurrence.guessed)
        # A tensor of the scan gives a range only if nothing else does.
        seen = [occurrence for occurrence in seen if not occurrence.use.recurrent] or seen[:1]
        if not seen:
            return self._unseen(binder)
        for occurrence in seen:
            if not binder.pack and len(occurrence.extents) != 1:
                raise CompileError(f"`{binder.name}` is one index, not a pack", occurrence.span)
        first = seen[0]
        if first.guessed:
            self.guessed.append(binder)
        for other in seen[1:]:
            if not self.scope.sizes.equal_shapes(first.extents, other.extents):
                raise self._disagreement(binder, first, other)
        return first.extents

    def _unseen(self, binder: s.Binder) -> tuple[Expr, ...]:
        """An error, unless a tensor of the scan has no shape yet and may give it a range later."""
        for use in self.unsolved:
            if binder.name in map(indices.bare_index, use.subscripts):
                note = f"declare `{use.name}` with as many packs, or give all but one a range"
                raise CompileError("cannot tell where these packs divide", use.span, note=note)
        if any(tensor.value is None for tensor in self.scope.recurrent.values()):
            self.guessed.append(binder)
            return (ONE,)
        raise indices.no_range(binder)

    def _disagreement(self, binder: s.Binder, a: _Occurrence, b: _Occurrence) -> ShapeError:
        sizes = self.scope.sizes

        def label(occurrence: _Occurrence) -> tuple[Span, str]:
            numbers = [sizes.peek(extent) for extent in occurrence.extents]
            return occurrence.span, f"{numbers if binder.pack else numbers[0]} here"

        types = {u.name: f"`{u.name}` is {u.tensor.describe(sizes)}" for u in (a.use, b.use)}
        note = " and ".join(types.values())
        for item, extent in zip(b.use.subscripts, b.use.tensor.shape):
            plain = all(isinstance(other, s.Name) for other in b.use.subscripts)
            if plain and not binder.pack and sizes.peek(extent) == sizes.peek(a.extents[0]):
                swap = {item.span: binder.name, b.span: item.span.text}
                fixed = ", ".join(swap.get(o.span, o.span.text) for o in b.use.subscripts)
                note += f"; did you mean `{b.use.name}[{fixed}]`?"
                break
        message = f"index `{binder.name}` has two different sizes"
        return ShapeError(message, labels=[label(a), label(b)], note=note)


def wrong_rank(use: Use, given: int, scope: Scope) -> ShapeError:
    axes = count(len(use.tensor.shape), "axis", "axes")
    message = f"`{use.name}` has {axes}, but {count(given, 'subscript')} here"
    return ShapeError(message, use.span, note=f"it is {use.tensor.describe(scope.sizes)}")


def _elementwise_names(node: s.Node) -> Iterator[str]:
    """The names whose length, if they are tuples, is that of `node`."""
    match node:
        case s.Name(name):
            yield name
        case s.Binary("in" | "not in", left):
            yield from _elementwise_names(left)
        case s.Binary() | s.Unary():
            yield from (name for child in node.children() for name in _elementwise_names(child))
        case s.Call(s.Name("where" | "minimum" | "maximum"), arguments):
            yield from (name for child in arguments for name in _elementwise_names(child))
