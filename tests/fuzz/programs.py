"""Random programs over the whole language, each with the arguments of one call."""

import dataclasses

import numpy as np
from expressions import TAPS
from idioms import Idioms
from spelling import written
from trees import Program, Signature, assigned, names_read, operator, with_scopes

_SMALL = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 7)
_MIXED = (1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 13, 15, 16, 17, 24, 31, 33, 65)
_TILED = (8, 16, 16, 17, 24, 32, 32, 33, 40, 48, 64)
_LONG = (100, 128, 130, 257, 600, 1030)
_STATEMENTS = {"plain": 26, "integers": 6, "paired": 3, "scatter": 8, "scan": 7, "linear_scan": 6}
_STATEMENTS |= {"call": 9, "product": 8, "chain": 2, "integer_product": 2, "convolution": 3}
_STATEMENTS |= {"attention": 3, "normalization": 2, "band": 4, "experts": 2, "pairs": 3, "order": 3}
_STATEMENTS |= {"broadcast": 1}
_SPECIALS = ([np.nan], [np.inf], [-np.inf], [0.0, -0.0], [np.nan, np.inf, -np.inf, 0.0, -0.0])


def generate(rng, is_tame=False, float_types=("f64", "f32", "f16", "bf16")):
    """A tame program is in `f64`, and its values are finite and have no ties."""
    weights = [{"f64": 9, "f32": 7}.get(name, 2) for name in float_types]
    float_type = "f64" if is_tame else rng.choices(float_types, weights)[0]
    attributes = {"shift": rng.randrange(4), "flag": rng.random() < 0.5}
    attributes["scale"] = round(rng.uniform(0.3, 1.2), 2)
    if not is_tame:
        attributes |= {"mode": rng.choice(["clip", "wrap"]), "taps": TAPS}
        attributes["short"] = rng.choice(["f16", "bf16", "f32", "f64"])
    program = Program(None, float_type, _sizes(rng, float_type, is_tame), attributes, {})
    is_strict = not is_tame and rng.random() < 0.08
    maker = Idioms(rng, program, is_tame, is_strict)
    if not is_tame and rng.random() < 0.12:
        maker.other_type = rng.choice(float_types)
    forms = rng.choices(
        list(_STATEMENTS), list(_STATEMENTS.values()), k=rng.choice([1, 1, 1, 1, 2, 2, 2, 3])
    )
    body = [statement for form in forms for statement in getattr(maker, form)()]
    used = {name for each in body for name in names_read(each) - assigned(each).keys()}
    visible = [tensor.name for tensor in maker.locals]
    outputs = [y for y in visible if y not in used or y == visible[-1] or rng.random() < 0.15]
    op = operator(Signature("f", tuple(maker.inputs), tuple(outputs)), body)
    if _shadows_an_index(op):
        return generate(rng, is_tame, float_types)
    program = dataclasses.replace(program, op=op)
    return dataclasses.replace(program, arrays=_values(rng, program, is_tame, is_strict))


def _shadows_an_index(op):
    """An operand is made with only its own indices in sight, so a reducer in it may take another."""
    reducers = ((node, bound) for node, bound in with_scopes(op) if node.op == "reduce")
    return any(each.data in bound for node, bound in reducers for each in node.args[0].args)


def tame(rng):
    """For tests that compare einsmith with itself: a source, its inputs and its attributes."""
    program = generate(rng, is_tame=True)
    while not any(tensor.kind == "float" and tensor.axes for tensor in program.inputs):
        program = generate(rng, is_tame=True)
    source, attributes = written(program)
    arrays = [program.arrays.get(tensor.name, np.asarray(0.25)) for tensor in program.inputs]
    return source, arrays, attributes


def _sizes(rng, float_type, is_tame):
    shares = [3, 8, 8 if "16" in float_type else 2, 1] if not is_tame else [1, 1, 0, 0]
    among = rng.choices([_SMALL, _MIXED, _TILED, _LONG], shares)[0]
    sizes = [rng.choice(_MIXED[:12] if among is _LONG else among) for _ in range(4)]
    if among is _LONG:
        sizes[0] = rng.choice(_LONG)
    elif among is _TILED:
        sizes[0] = rng.choice([1, 2, 3])
    rng.shuffle(sizes)
    return dict(zip("IJKL", sizes)) | {"R": rng.choice([2, 3])}


def _values(rng, program, is_tame, is_strict):
    random_ = np.random.default_rng(rng.randrange(2**32))
    specials = rng.choice(_SPECIALS) if not is_tame and rng.random() < 0.3 else None

    def floats(shape):
        x = random_.standard_normal(shape)
        if not is_tame:
            x = rng.choice([x] * 12 + [np.rint(2 * x) / 2, np.rint(2 * x) / 2, 8 * x, x / 64])
        x = np.array(x)
        for _ in range(rng.choice([0, 1, 1, 2, 3]) if specials and x.size else 0):
            x.flat[rng.randrange(x.size)] = rng.choice(specials)
        return x

    def integers(tensor, shape, limits):
        if not tensor.name.startswith("to"):
            bound = rng.choice([4, 10, 100, 40_000, 2**33]) if not is_tame else 10
            bound = rng.choice([bound, limits.max]) if tensor.kind == "u64" else bound
            low, high = max(limits.min, -bound), min(limits.max, bound)
            return random_.integers(
                low, high, shape, np.uint64 if high >> 63 else int, endpoint=True
            )
        size = min(program.size(tensor.name[2]), limits.max)
        ids = random_.integers(0, max(size, 1), shape).astype(limits.dtype)
        if is_strict and ids.size and rng.random() < 0.5:
            ids[rng.randrange(ids.size)] = rng.choice([size, max(limits.min, -1), limits.max])
        return np.sort(ids) if rng.random() < 0.3 else ids

    arrays = {}
    for tensor in program.inputs:
        shape, dtype = program.shape(tensor.axes), program.numpy(tensor.dtype)
        if tensor.kind in ("int", "u64"):
            values = integers(tensor, shape, np.iinfo(dtype))
        elif tensor.kind == "bool":
            values = random_.random(shape) < 0.6
        elif tensor.kind == "complex":
            values = np.stack([floats(shape), floats(shape)], -1).view(complex)[..., 0]
        else:
            values = floats(shape)
        if tensor.name != "bias" or rng.random() < 0.5:
            arrays[tensor.name] = np.asarray(values).astype(dtype)
    return arrays
