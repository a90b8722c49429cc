"""The interface of `onnx.backend`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.backend.base import BackendRep, namedtupledict

from einsmith._dispatch.arguments import as_array
from einsmith._gpu import to_gpu
from einsmith.dsl.diagnostics import BackendError, CompileError, ShapeError, count, suggest
from einsmith.onnx._graph import Translation, flattened
from einsmith.onnx._translations import Translations
from einsmith.onnx._values import UnsupportedError, element_type


class Model(BackendRep):
    """A graph that is ready to run. It is translated when it meets its inputs."""

    __module__ = "einsmith.onnx"

    def __init__(self, model: Any, backend: str) -> None:
        self._backend = backend
        graph = model.graph
        self._weights: dict[str, Any] = {
            t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer
        }
        if backend == "cuda":
            self._weights = {name: to_gpu(array) for name, array in self._weights.items()}
        self._declared = {value.name: value.type.tensor_type for value in graph.input}
        self._outputs = namedtupledict("Outputs", [value.name for value in graph.output])
        self._translations = Translations(model, self._weights)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or name. `inputs` is a list, a dict by name, or one array."""
        translation, arrays = self._bind(self._fed(inputs))
        return self._result(translation.op.on(self._backend)(*arrays))

    def vjp(
        self, inputs: Any, wrt: Sequence[str] | None = None
    ) -> tuple[tuple[Any, ...], Callable[..., dict[str, Any]]]:
        """The outputs, and a function from their cotangents to the gradients by name."""
        translation, arrays = self._bind(fed := self._fed(inputs))
        floats = {name: x for name, x in translation.given.items() if x.dtype.is_float}
        names = floats if wrt is None else [wrt] if isinstance(wrt, str) else wrt
        for name in set(names) - floats.keys():
            raise ShapeError(f"there is no float input `{name}`", note=suggest(name, floats))
        wanted = {name: floats[name] for name in names}
        used = [value.name for value in wanted.values() if value in translation.inputs]
        outputs, pull = translation.op.on(self._backend).vjp(*arrays, wrt=used)

        def by_name(*cotangents: Any) -> dict[str, Any]:
            found = pull(*cotangents)
            return {
                name: np.asarray(found[x.name])
                if x.name in found
                else np.zeros((self._weights | fed)[name].shape, x.dtype.numpy)
                for name, x in wanted.items()
            }

        return self._result(outputs), by_name

    def source(self, inputs: Any) -> str:
        """The `.ein` text of the op `model`, for inputs like these."""
        return self._translations.find(self._fed(inputs)).source

    def _result(self, outputs: Any) -> tuple[Any, ...]:
        several = outputs if isinstance(outputs, tuple) else [outputs]
        result: tuple[Any, ...] = self._outputs(*map(np.asarray, several))
        return result

    def _bind(self, fed: dict[str, Any]) -> tuple[Translation, list[Any]]:
        """The translation for the inputs `fed`, and the arguments of its op."""
        translation = self._translations.find(fed)
        if translation.symbols:
            # Other strides would take another compile.
            fed = {
                k: np.asarray(a, order="C") if isinstance(a, np.ndarray) else a
                for k, a in fed.items()
            }
        own = translation.values.arrays | {translation.given[k]: a for k, a in fed.items()}
        own |= {seed: np.random.randint(2**62, size=()) for seed in translation.values.seeds}
        return translation, [own[value] for value in translation.inputs]

    def _fed(self, inputs: Any) -> dict[str, Any]:
        needed = [name for name in self._declared if name not in self._weights]
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(needed):
                raise ShapeError(
                    f"the model takes {count(len(needed), 'input')}, not {len(inputs)}"
                )
            inputs = dict(zip(needed, inputs))
        for name in inputs.keys() - self._declared.keys() - self._weights.keys():
            raise ShapeError(f"the model has no input `{name}`", note=suggest(name, needed))
        for name in set(needed) - inputs.keys():
            raise ShapeError(f"the input `{name}` is missing")
        return {name: self._checked(name, value) for name, value in inputs.items()}

    def _checked(self, name: str, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        array, declared = as_array(name, value, None), self._declared.get(name)
        if declared is None:
            dtype, shape = self._weights[name].dtype, list(self._weights[name].shape)
        else:
            dtype = element_type(declared.elem_type, name).numpy
            sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in declared.shape.dim]
            shape = sizes if declared.HasField("shape") else list(array.shape)
        fits = len(shape) == len(array.shape) and all(
            n < 0 or n == m for n, m in zip(shape, array.shape)
        )
        if array.dtype != dtype or not fits:
            raise ShapeError(
                f"`{name}` must be {dtype}{shape}, not {array.dtype}{list(array.shape)}"
            )
        return array


def prepare(model: Any, device: str = "CPU", **options: Any) -> Model:
    """`model` is a `ModelProto` or a path. An operator without a translation is refused here."""
    if device not in ("CPU", "CUDA"):
        raise BackendError(f"there is no device `{device}`", note="the devices are CPU and CUDA")
    try:
        proto = onnx.load(model) if isinstance(model, str | os.PathLike) else model
        onnx.checker.check_model(model)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise CompileError("this is not a valid ONNX model", note=str(error)) from None
    return Model(flattened(proto), device.lower())


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Prepares a model, and runs it once."""
    return prepare(model, device).run(inputs)


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` takes the model's operators and types."""
    try:
        flattened(model)
    except UnsupportedError:
        return False
    return supports_device(device)


def supports_device(device: str) -> bool:
    """Whether models can run on "CPU" or "CUDA" here."""
    if device == "CUDA":
        try:
            to_gpu(np.zeros(1, np.float32))
        except BackendError:
            return False
    return device in ("CPU", "CUDA")
