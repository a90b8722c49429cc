"""Shrinks a trial that fails, by keeping each simplification after which it fails in the same way."""

import dataclasses

import numpy as np
from spelling import written
from trees import Node, assigned, cast, lift, names_read, ranged, size_of, with_scopes

_SIMPLEST = {"int": lift(1), "bool": lift(True), "weak": lift(1.0), "float": cast("T", 1)}
_SIMPLEST |= {"complex": cast("C", 1), "u64": cast("u64", 1)}


def shrink(trial, fails):
    """`fails` takes a trial. A candidate need not be valid, as it then fails in another way."""
    passed = set()
    while True:
        before = trial
        for simpler in (_settings, _outputs, _trees, _sizes, _values):
            position = 0
            while position < len(candidates := list(simpler(trial))):
                candidate = candidates[position]
                key = _key(candidate)
                if key and key not in passed and key != _key(trial) and fails(candidate):
                    trial = candidate
                else:
                    passed.add(key)
                    position += 1
        if trial is before:
            return trial


def _key(trial):
    """None if it reads what it does not define."""
    op = trial.program.op
    known = {*assigned(op), *(tensor.name for tensor in op.data.inputs)}
    if not {*names_read(op), *op.data.outputs} <= known or _has_free_index(op):
        return None
    return str(trial), b"".join(x.tobytes() for x in trial.arrays().values())


def _has_free_index(op):
    names = ((node.data, bound) for node, bound in with_scopes(op) if node.op == "name")
    return any(x[0] in "ijklrh" and x != "has(bias)" and x not in bound for x, bound in names)


def _changed(trial, **changes):
    return dataclasses.replace(trial, program=dataclasses.replace(trial.program, **changes))


def _settings(trial):
    plain = {"mode": "call", "schedule": None, "varying": "", "level": None, "threads": 1}
    plain |= {"optimized": False, "verified": False, "keeps_gaps": False, "layouts": {}}
    plain |= {"imports": False}
    for name, value in plain.items():
        yield dataclasses.replace(trial, **{name: value})
    if trial.mode != "call":
        yield dataclasses.replace(trial, mode="vjp")
    for name in trial.layouts:
        yield dataclasses.replace(
            trial, layouts={k: x for k, x in trial.layouts.items() if k != name}
        )


def _pruned(op):
    """Without the statements that no output needs."""
    needed, kept = set(op.data.outputs), []
    for statement in reversed(op.args[0].args):
        if needed & assigned(statement).keys():
            needed |= names_read(statement)
            kept.insert(0, statement)
    return op.with_args([op.args[0].with_args(kept), op.args[1]])


def _outputs(trial):
    """Fewer or earlier outputs, and inputs in the place of locals."""
    op, program = trial.program.op, trial.program
    for name in assigned(op):
        single = dataclasses.replace(op, data=op.data._replace(outputs=(name,)))
        if len(op.data.outputs) > 1 or len(_pruned(single).args[0].args) < len(op.args[0].args):
            yield _changed(trial, op=_pruned(single))
    for n, statement in enumerate(op.args[0].args):
        (tensor, *others), block = assigned(statement).values() or [None], op.args[0]
        if tensor and not others and tensor.kind == "float" and tensor.name not in op.data.outputs:
            if "H" not in map(size_of, tensor.axes):
                inputs = (*op.data.inputs, tensor._replace(dtype="T"))
                rest = block.with_args(block.args[:n] + block.args[n + 1 :])
                given = Node("op", "op", (rest, op.args[1]), op.data._replace(inputs=inputs))
                values = np.random.default_rng(n).standard_normal(program.shape(tensor.axes))
                arrays = program.arrays | {
                    tensor.name: np.asarray(values).astype(program.numpy("T"))
                }
                yield _changed(trial, op=_pruned(given), arrays=arrays)


def _trees(trial):
    for op in _simpler(trial.program.op):
        yield _changed(trial, op=_pruned(op))


def _simpler(node):
    """Each tree that differs from `node` in one place, those that lose the most first."""
    if node.op == "op" and node.data.attributes is not None:
        return
    args = node.args
    if node.kind in _SIMPLEST and not any(each.op == "whole" for each in node.walk()):
        below = [each for arg in args for each in (arg, *arg.args)]
        yield from (each for each in below if each.kind == node.kind and node.op != "read")
        if node.op != "literal" and not (node.op == "cast" and args[0].op == "literal"):
            yield _SIMPLEST[node.kind]
    if node.op == "range" and args:
        yield ranged(node.data)
    elif node.op == "scan" and args[1].op != "literal":
        yield node.with_args([args[0], lift(False)])
    elif node.op == "if":
        yield from (block.args[0] for block in args[1:] if len(block.args) == 1)
    elif node.op == "define" and (node.data.dtype or node.data.style):
        yield dataclasses.replace(node, data=node.data._replace(dtype=None, style=""))
    if len(args) > 1 and args[0].kind in ("statement", "update", "range") and node.op != "if":
        yield from (node.with_args(args[:n] + args[n + 1 :]) for n in range(len(args)))
    for n, arg in enumerate(args):
        if not (node.op == "scan" and n == 1 and arg.op == "literal"):
            for simpler in _simpler(arg):
                if not (node.op == "??" and n == 0 and simpler.op != "read"):
                    yield node.with_args((*args[:n], simpler, *args[n + 1 :]))


def _sizes(trial):
    program, source = trial.program, written(trial.program)[0]
    for name, size in program.sizes.items():
        for smaller in sorted({1, 2, size // 2, size * 3 // 4, size - 1}) * (name in source):
            if 0 < smaller < size:
                other = dataclasses.replace(program, sizes=program.sizes | {name: smaller})
                arrays = {}
                for tensor in (t for t in program.inputs if t.name in program.arrays):
                    x = program.arrays[tensor.name][(*map(slice, other.shape(tensor.axes)), ...)]
                    is_cut = tensor.name.startswith(f"to{name}")
                    arrays[tensor.name] = (
                        np.where((x >= smaller) & (x < size), 0, x) if is_cut else x
                    )
                yield _changed(trial, sizes=other.sizes, arrays=arrays)


def _values(trial):
    for name, x in trial.arrays().items():
        if x.dtype.kind in "fV":
            wide = x.astype(float)
            for simpler in (
                np.ones(x.shape),
                np.nan_to_num(wide, nan=1, posinf=1, neginf=1),
                np.rint(wide * 4) / 4,
            ):
                if not np.all(wide == 1):
                    arrays = trial.program.arrays | {name: np.asarray(simpler).astype(x.dtype)}
                    yield _changed(trial, arrays=arrays)
