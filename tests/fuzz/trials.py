"""One random program on one backend, against the oracle. Its number decides everything."""

import contextlib
import dataclasses
import functools
import random
import tempfile
import warnings
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conftest import scramble
from guards import guarded
from layouts import LAYOUTS, laid_out, prepared
from levels import LEVELS, at_level
from oracle import Oracle, UndecidedError
from programs import generate
from samples import Arithmetic, data, doubt, exact, finite
from spelling import in_two_files, written
from support import afresh
from trees import DTYPES, FLOATS, Program, assigned
from verdicts import MismatchError, Tally

import einsmith as es
from einsmith._dispatch import plan
from einsmith.backends import PASS_HOOKS
from einsmith.backends.cpu import codegen, jit
from einsmith.backends.cpu.host import host
from einsmith.backends.cuda import arrays as device_arrays
from einsmith.lowering import hooks

BACKENDS = {"cpu": 470, "cuda-sim": 420, "reference": 100, "mlir": 7, "vulkan": 3}
MODES = {"call": 34, "vjp": 38, "add": 10, "grad": 9, "jvp": 6, "second": 3}
"""Both with their weights. "add" is `vjp` with `req="add"`, and "second" the `vjp` of `op.grad()`."""


@dataclasses.dataclass(frozen=True)
class Trial:
    program: Program
    backend: str
    mode: str
    layouts: dict
    """By input. "out" is the layout of the results, if the call is given arrays for them."""
    schedule: int | None = None
    """The seed of random tiles, fusion and thresholds."""
    level: str | None = None
    """An x86 level, for `levels.at_level`."""
    varying: str = ""
    """The sizes that have had other values, and so are arguments of the kernel."""
    optimized: bool = False
    """LLVM's optimiser takes a quarter of the time, so most trials go without it."""
    verified: bool = False
    """Whether the IR is verified after each pass."""
    threads: int = 1
    guard_at_end: bool = True
    keeps_gaps: bool = False
    """An upload packs an array with wide gaps. This gives the emulator's kernels its strides."""
    imports: bool = False
    """Whether what the op calls is in a second file, with a BOM and CRLF."""

    def __str__(self):
        """What it takes to see the fault again."""
        source, attributes = written(self.program)
        lines = [source]
        with np.printoptions(floatmode="unique", threshold=60, linewidth=200):
            for name, x in self.arrays().items():
                values = np.array2string(
                    x.astype(float) if x.dtype.kind == "V" else x, separator=", "
                )
                lines.append(f"{name}: {x.dtype}{list(x.shape)} = {' '.join(values.split())}")
        settings = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}
        settings = {k: v for k, v in settings.items() if v and v != getattr(Trial, k, None)}
        return "\n".join(
            [*lines, ", ".join(f"{k} = {v!r}" for k, v in (attributes | settings).items())]
        )

    def arrays(self):
        given = (t.name for t in self.program.inputs if t.name in self.program.arrays)
        return {name: prepared(self.program.arrays[name], self.layouts.get(name)) for name in given}


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def trial_of(number, backend=None, gpu="cuda-sim"):
    rng = random.Random(number)
    chosen, mode = _weighted(rng, BACKENDS), _weighted(rng, MODES)
    backend = backend or chosen.replace("cuda-sim", gpu)
    program = generate(rng)
    if any(node.op == "op" and node.args[1].args for node in _all_nodes(program.op)):
        mode = mode.replace("jvp", "vjp").replace("second", "grad")
    if program.float_type != "f64":
        mode = mode.replace("second", "grad")
    layouts = {name: _weighted(rng, LAYOUTS) for name in [*program.arrays, "out"]}
    layouts = {
        k: x for k, x in layouts.items() if x != "row-major" and (k, x) != ("out", "repeated")
    }
    return Trial(
        program,
        backend,
        mode,
        layouts,
        schedule=rng.choice([None, number, number, number]),
        level=rng.choice([None, None, "x86-64", *LEVELS]) if backend == "cpu" else None,
        varying="".join(size for size in rng.sample("IJKLIJKLR", 3) if rng.random() < 0.9)
        * (rng.random() < 0.25),
        optimized=rng.random() < (0.3 if backend == "cpu" else 0.1),
        verified=rng.random() < 0.25,
        threads=rng.choice([1] * 7 + [3]),
        guard_at_end=rng.random() < 0.75,
        keeps_gaps=backend == "cuda-sim" and rng.random() < 0.6,
        imports=rng.random() < 0.3,
    )


def _all_nodes(node):
    yield node
    for arg in node.args:
        yield from _all_nodes(arg)


def _epsilon(trial):
    """One for the whole program, so a mixed one is held only to its narrowest type."""
    program, nodes = trial.program, list(_all_nodes(trial.program.op))
    types = [t.dtype for t in (*program.inputs, *assigned(program.op).values()) if t.dtype]
    types = {program.dtype(name) for name in (*types, "T")} & {"f16", "bf16", "f32", "f64"}
    short = [DTYPES[name] for name in ("bf16", "f16") if name in types]
    casts = (program.dtype(node.data) for node in nodes if node.op == "cast")
    short = short or [DTYPES[name] for name in casts if name in ("bf16", "f16")]
    epsilon = 2.0**-50 if types == {"f64"} else 2.0**-23
    # The second derivative of a formula may cancel where its value and its first do not.
    epsilon = max(epsilon, 1e-10) if trial.mode == "second" else epsilon
    has_tensor_cores = trial.backend.startswith("cuda") and types & {"f16", "bf16"}
    return epsilon, short[0] if has_tensor_cores else None, {DTYPES[name] for name in types}


def _optimized(machine, text):
    if machine != host():
        codegen.object_code(text, machine)  # This cannot run here, but LLVM may crash on it.
    return codegen.object_code(text, host()), False


def _unoptimized(text):
    """At level 0, LLVM folds the load of an `f64` into a 16-byte blend, which can hit a guard page."""
    return codegen.new_target_machine(host(), 1).emit_object(codegen.parsed(text, host())), False


def _in_place(device, array, copied=device_arrays.uploaded):
    """The emulator can read a huge-strided array where it is, as if it were on the GPU already."""
    low, high = device_arrays.reach(array)
    if high - low < 1 << 30:
        return copied(device, array)
    layout = array.shape, array.dtype, array.strides
    return device_arrays.DeviceArray(*layout, device, array.ctypes.data, array)


@contextlib.contextmanager
def _configured(trial):
    threads, watchers = es.get_num_threads(), list(PASS_HOOKS)
    with (
        guarded(trial.guard_at_end),
        pytest.MonkeyPatch.context() as patch,
        np.errstate(all="ignore"),
    ):
        machine = at_level(patch, trial.level)
        if trial.schedule is not None and trial.backend in ("cpu", "cuda", "cuda-sim"):
            scramble(patch, trial.schedule)
        # Nothing is ever compiled twice, so the disk cache would only take time.
        patch.setattr(plan, "stored", lambda definition, variant, key, make: make())
        compiled = functools.partial(_optimized, machine) if trial.optimized else _unoptimized
        patch.setattr(jit, "object_code", compiled)
        if trial.keeps_gaps:
            patch.setattr(device_arrays, "_MAX_SPREAD", 2**62)
            patch.setattr(device_arrays, "uploaded", _in_place)
        es.set_num_threads(trial.threads)
        PASS_HOOKS[:] = [hooks.verify] * trial.verified
        try:
            yield
        finally:
            es.set_num_threads(threads)
            PASS_HOOKS[:] = watchers
            host.cache_clear()


def run(trial):
    """Raises if einsmith is wrong, and else gives a `Tally` of what was compared."""
    with _configured(trial):
        return _Run(trial).check()


def warm_up():
    """Imports and compiles what all trials share. It starts no thread, so a fork may follow."""
    x = np.ones((2, 3), "f4")
    for backend in ("cpu", "cuda-sim"):
        with _configured(Trial(None, backend, "vjp", {})):
            afresh(es.std.softmax, backend).vjp(x)[1](x)


def _compiled(source, imports):
    if not imports:
        return es.compile(source)
    with tempfile.TemporaryDirectory() as folder:
        main, library = in_two_files(source, "library.ein")
        Path(folder, "library.ein").write_text(library, "utf-8-sig", newline="\r\n")
        Path(folder, "main.ein").write_text(main, "utf-8")
        return es.load(Path(folder, "main.ein"))


def _several(results):
    return list(results) if isinstance(results, tuple) else [results]


class _Run:
    def __init__(self, trial):
        self.trial, self.tally = trial, Tally()
        self.program = dataclasses.replace(trial.program, arrays=trial.arrays())
        epsilon, operand_type, self.float_types = _epsilon(trial)
        self.arithmetic = Arithmetic(epsilon, operand_type)
        try:
            self.oracle = Oracle(self.program, self.arithmetic)
        except UndecidedError:
            self.oracle = None
        source, self.attributes = written(self.program)
        with warnings.catch_warnings(action="ignore", category=es.CompileWarning):
            self.f = afresh(_compiled(source, trial.imports).f, trial.backend)
        self.inputs = {name: self.placed(name, x) for name, x in self.program.arrays.items()}
        locals_ = assigned(self.program.op)
        self.outputs = [locals_[name] for name in self.program.op.data.outputs]
        floats = [name for name, x in self.program.arrays.items() if x.dtype.kind not in "iub"]
        self.wrt = [name for name in floats if self.random(name).random() < 0.85] or floats

    def random(self, name):
        """Shrinking one part of a program then leaves the other parts' numbers alone."""
        return np.random.default_rng(zlib.crc32(f"{name} {self.trial.guard_at_end}".encode()))

    def placed(self, name, array):
        return laid_out(array, self.trial.layouts.get(name, "row-major"), self.trial.guard_at_end)

    def seed(self, name, tensor):
        """A cotangent or a tangent, which every float type holds exactly. A few are zero."""
        shape, rng = self.program.shape(tensor.axes), self.random(f"d_{name}")
        parts = np.clip(np.rint(rng.standard_normal((*shape, 2)) * 32), -127, 127) / 32
        values = parts.view(complex)[..., 0] if tensor.kind == "complex" else parts[..., 0]
        return np.asarray(values * (rng.random(shape) > 0.05))

    def vary(self, f, **more):
        """A size that has had three values is a run-time argument, which then serves others too."""
        tensors = {tensor.name: tensor for tensor in self.program.inputs}
        tensors |= {f"d_{tensor.name}": tensor for tensor in self.outputs}
        for growth in (1, 2, 7)[: 2 + len(self.trial.varying) % 2] * bool(self.trial.varying):
            grown = {
                k: n + growth * (k in self.trial.varying) for k, n in self.program.sizes.items()
            }
            other = dataclasses.replace(self.program, sizes=grown)
            arrays = {}
            for name, x in (self.inputs | more).items():
                layout = self.trial.layouts.get(name, "row-major").replace("huge", "padded")
                arrays[name] = laid_out(
                    np.zeros(other.shape(tensors[name].axes), x.dtype), layout, True
                )
            attributes = {
                k: grown.get(k, x + growth if k == "shift" else x)
                for k, x in self.attributes.items()
            }
            f._dispatcher.plan((), arrays | attributes)
        return f

    def check(self):
        mode = self.trial.mode
        if not (self.wrt and any(tensor.kind in FLOATS for tensor in self.outputs)):
            mode = "call"
        try:
            getattr(self, f"check_{mode}")()
        except es.BoundsError as error:
            if self.oracle and not self.oracle.may_raise:
                raise MismatchError(
                    f"no subscript is out of range, but: {error}", "a false alarm"
                ) from None
            # The one thing that is compared is whether it raises.
            self.tally["checked" if self.oracle and self.oracle.must_raise else "unchecked"] += 1
            return self.tally
        if not self.oracle:
            self.tally["unchecked"] += sum(
                np.prod(self.program.shape(t.axes), dtype=int).item() for t in self.outputs
            )
        return self.tally

    def compare_outputs(self, found):
        if not self.oracle:
            return
        if self.oracle.must_raise:
            raise MismatchError(
                "an output needs a subscript that is out of range, but nothing is raised",
                "no error",
            )
        for tensor, y, expected in zip(self.outputs, found, self.oracle.outputs, strict=True):
            if tensor.dtype:
                allowed = {self.program.numpy(tensor.dtype)}
            elif len(self.float_types) == 1 and tensor.kind in FLOATS:
                allowed = {self.program.numpy("C" if tensor.kind == "complex" else "T")}
            else:
                allowed = {y.dtype}
            if y.dtype not in allowed:
                raise MismatchError(f"{tensor.name} has the type {y.dtype}", "a wrong type")
            self.tally.compare(tensor.name, y, expected)

    def compare_derivative(self, name, found, expected, **options):
        if self.arithmetic.hides_nan:
            expected = doubt(expected.clone(), ~finite(data(expected)))
        options |= {"floor": self.arithmetic.tiny, "or_nan": self.arithmetic.spreads_nan}
        self.tally.compare(name, found, expected, is_derivative=True, **options)

    def seeds(self):
        return [self.seed(t.name, t) if t.kind in FLOATS else None for t in self.outputs]

    def gradients(self, cotangents, graph=False):
        leaves = [self.oracle.leaves[name] for name in self.wrt]
        return self.oracle.pull(self.oracle.outputs, cotangents, leaves, graph)

    def exact_gradients(self, seeds):
        gradients = self.gradients([None if x is None else exact(x) for x in seeds])
        return [self.arithmetic.jitter(g, self.arithmetic.epsilon) for g in gradients]

    def typed(self, seeds):
        """In the types of the outputs."""
        types = self.f._dispatcher.plan((), self.inputs | self.attributes)[0].output_types
        return [
            None if x is None else self.placed("out", x.astype(t.numpy))
            for x, t in zip(seeds, types)
        ]

    def check_call(self):
        f, out = self.vary(self.f), None
        if "out" in self.trial.layouts:
            types = f._dispatcher.plan((), self.inputs | self.attributes)[0].output_types
            shapes = (self.program.shape(tensor.axes) for tensor in self.outputs)
            out = tuple(self.placed("out", np.full(s, 77, t.numpy)) for s, t in zip(shapes, types))
        results = _several(f(**self.inputs, **self.attributes, out=out))
        self.compare_outputs(out or results)

    def check_vjp(self, adds=False):
        results, pull = self.vary(self.f).vjp(**self.inputs, **self.attributes, wrt=self.wrt)
        self.compare_outputs(_several(results))
        seeds, inputs = self.seeds(), {t.name: t for t in self.program.inputs}
        if sum(x is not None for x in seeds) > 1 and self.random("none").random() < 0.3:
            seeds[0] = None
        before = {k: self.seed(k, inputs[k]) if adds else np.nan for k in self.wrt}
        totals = {
            k: self.placed("out", np.full(x.shape, before[k]).astype(x.dtype))
            for k, x in self.inputs.items()
            if k in self.wrt
        }
        pull(*self.typed(seeds), out=totals, req="add" if adds else "write")
        for name, gradient in zip(self.wrt, self.exact_gradients(seeds)) if self.oracle else ():
            slack = 0
            if adds:
                # Its terms may be added to `out` one by one, or it may be rounded first.
                epsilon = max(
                    self.arithmetic.epsilon, float(ml_dtypes.finfo(totals[name].dtype).eps)
                )
                slack = 16 * self.arithmetic.sum_error(500) * abs(before[name])
                slack = slack + epsilon * np.nan_to_num(abs(data(gradient)[..., 0]), posinf=0)
                gradient = gradient + exact(before[name])
            self.compare_derivative(f"d_{name}", totals[name], gradient, slack=slack)

    def check_add(self):
        self.check_vjp(adds=True)

    def gradient_op(self):
        """`op.grad()`, its arguments, and the cotangents among them."""
        seeds = self.seeds()
        named = {f"d_{t.name}": x for t, x in zip(self.outputs, self.typed(seeds)) if x is not None}
        f = self.vary(afresh(self.f.grad(self.wrt)), **named)
        return f, self.inputs | named | self.attributes, seeds

    def check_grad(self):
        f, arguments, seeds = self.gradient_op()
        found = _several(f(**arguments))
        if self.oracle and not self.oracle.must_raise:
            for name, g, expected in zip(self.wrt, found, self.exact_gradients(seeds), strict=True):
                self.compare_derivative(f"d_{name}", g, expected)

    def compare_pushed(self, name, found, expected):
        """The manual says nothing of which tangents or second derivatives are not finite."""
        expected = self.arithmetic.jitter(expected, 4 * self.arithmetic.epsilon)
        self.compare_derivative(name, found, doubt(expected, ~finite(data(expected))))

    def input_seeds(self):
        inputs = {tensor.name: tensor for tensor in self.program.inputs}
        return {name: self.seed(name, inputs[name]) for name in self.wrt}

    def check_jvp(self):
        """The gradient is linear in the cotangents, and its own gradient by them is the tangent."""
        tangents, names = self.input_seeds(), [tensor.name for tensor in self.program.inputs]
        given = {k: x.astype(self.inputs[k].dtype) for k, x in tangents.items()}
        arguments = ([arrays.get(name) for name in names] for arrays in (self.inputs, given))
        results, pushed = map(_several, self.vary(self.f).jvp(*arguments, **self.attributes))
        self.compare_outputs(results)
        if not self.oracle:
            return
        # One that is zero would hide a NaN in its own partial derivative.
        seeds = [x if x is None else exact(x + 1 / 64).requires_grad_() for x in self.seeds()]
        gradients = self.gradients(seeds, graph=True)
        self.arithmetic.first_order = False
        self.arithmetic.spreads_nan |= self.arithmetic.spreads_nan_forward
        floats = [x for x in seeds if x is not None]
        expected = iter(self.oracle.pull(gradients, [*map(exact, tangents.values())], floats))
        for tensor, tangent in zip(self.outputs, pushed):
            if tensor.kind in FLOATS:
                self.compare_pushed(f"the tangent of {tensor.name}", tangent, next(expected))

    def check_second(self):
        (f, arguments, seeds), directions = self.gradient_op(), self.input_seeds()
        _, pull = f.vjp(**arguments, wrt=self.wrt)
        found = pull(*(x.astype(self.inputs[k].dtype) for k, x in directions.items()))
        if not self.oracle or self.oracle.must_raise:
            return
        gradients = self.gradients([None if x is None else exact(x) for x in seeds], graph=True)
        self.arithmetic.first_order = False
        leaves = [self.oracle.leaves[name] for name in self.wrt]
        expected = self.oracle.pull(gradients, [*map(exact, directions.values())], leaves)
        for name, wanted in zip(self.wrt, expected):
            self.compare_pushed(f"the second derivative by {name}", found[name], wanted)
