"""Turns what a caller passes into arrays and attribute values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._definition import Definition
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray, borrowed
from einsmith.dsl.diagnostics import ShapeError, Span, count, suggest
from einsmith.frontend.elaborate.signature import attribute_kind
from einsmith.frontend.elaborate.values import settled
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.dtypes import BOOL, F64, I64, DType
from einsmith.frontend.ir.semantics import Array

Attribute = bool | int | float | str | DType | None | tuple[bool | int | float, ...]

_PLAIN = (list, tuple, range, bool, int, float, complex)


def element_type(array: AnyArray) -> DType:
    return dtypes.BY_NUMPY_NAME[dtypes.numpy_name(array.dtype)]


def as_array(name: str, value: Any, span: Span | None) -> AnyArray:
    """`value` as an array that a kernel can read in place."""
    try:
        if not isinstance(value, np.ndarray) and (resident := borrowed(value)):
            return resident
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise ShapeError(f"`{name}` is not an array of numbers", span, note=str(error)) from None
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
        note = f"pass `{name}.filled(…)`"
        raise ShapeError(f"`{name}` is a masked array, whose mask would be lost", span, note=note)
    if dtypes.numpy_name(array.dtype) not in dtypes.BY_NUMPY_NAME:
        note = f"the element types are {', '.join(dtypes.BY_NAME)}"
        raise ShapeError(f"`{name}` has elements of type {array.dtype}", span, note=note)
    whole_strides = all(stride % array.itemsize == 0 for stride in array.strides)
    if array.flags.aligned and array.dtype.isnative and whole_strides:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def adopt(name: str, value: Any, dtype: DType, span: Span) -> Array:
    """A list or a Python number as an array of `dtype`, which must hold its values."""
    array = np.asarray(as_array(name, value, span))
    _check_not_complex(f"`{name}`", array, dtype, span)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    if not dtype.is_float and not np.array_equal(converted, array):
        raise ShapeError(f"`{name}` must be {dtype}, which cannot hold its values", span)
    return converted


def _check_not_complex(name: str, array: AnyArray, dtype: DType, span: Span) -> None:
    if array.dtype.kind == "c" and not dtype.is_complex:
        raise ShapeError(f"{name} must be {dtype}, which cannot hold complex numbers", span)


def like(name: str, value: Any, shape: tuple[int, ...], dtype: DType, span: Span) -> AnyArray:
    """A tangent or cotangent as a row-major array. A Python number stands for every element."""
    if type(value) is np.ndarray and value.flags.carray:
        if value.dtype == dtype.numpy and value.shape == shape:
            return value
    array = as_array(name, value, span)
    _check_not_complex(name, array, dtype, span)
    if type(value) in (int, float, complex):
        array = np.broadcast_to(array, shape)
    if array.shape != shape:
        raise ShapeError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}", span)
    if isinstance(array, DeviceArray):
        from einsmith.backends.cuda import copies

        return copies.row_major(array, dtype)
    return np.asarray(array, dtype.numpy, order="C")


class Binder:
    """Matches the arguments of a call to the parameters of one op."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        source = definition.source
        self.span = source.span
        self.attributes = {a.name.text: a for a in source.syntax.attributes}
        self.kinds = {name: attribute_kind(a, source.unit) for name, a in self.attributes.items()}
        self.elements = {p.name.text: p.type.element.text for p in source.syntax.inputs}

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, AnyArray], dict[str, Attribute]]:
        """The inputs that were given, in the op's order, and the attributes."""
        attributes = {k: self.attribute(k, v) for k, v in keywords.items() if k in self.attributes}
        for name, attribute in self.attributes.items():
            if attribute.default is None and name not in attributes:
                note = f"pass it by keyword: `{name}=…`"
                raise ShapeError(
                    f"the attribute `{name}` is missing", attribute.name.span, note=note
                )
        arrays: dict[str, AnyArray] = {}
        names: list[str] = []
        # Which cotangents a gradient takes depends on which of the inputs before them are floats.
        while names != (names := self.definition.inputs(float_names(arrays))):
            given = dict(zip(names, args)) | {k: keywords[k] for k in names if k in keywords}
            arrays = self._arrays(
                {k: given[k] for k in names if given.get(k) is not None}, attributes
            )
        self._check_names(names, len(args), keywords)
        return arrays, attributes

    def _check_names(self, names: list[str], positional: int, keywords: Mapping[str, Any]) -> None:
        op = self.definition.name
        if positional > len(names):
            note = "attributes are passed by keyword" if self.attributes else None
            message = f"`{op}` takes {count(len(names), 'input')}, not {positional}"
            raise ShapeError(message, self.span, note=note)
        for name in keywords:
            if name in names[:positional]:
                raise ShapeError(f"`{name}` is given twice", self.span)
            if name not in names and name not in self.attributes:
                known = [*names, *self.attributes]
                note = suggest(name, known) or f"it takes {', '.join(known) or 'nothing'}"
                raise ShapeError(f"`{op}` has no input or attribute `{name}`", self.span, note=note)

    def _arrays(
        self, given: dict[str, Any], attributes: dict[str, Attribute]
    ) -> dict[str, AnyArray]:
        arrays = {name: as_array(name, value, self.span) for name, value in given.items()}
        plain = [name for name, value in given.items() if type(value) in _PLAIN]
        types = {k: v for k, v in attributes.items() if isinstance(v, DType)} | dtypes.RESERVED
        for name in arrays:
            if name not in plain and name in self.elements:
                types.setdefault(self.elements[name], element_type(arrays[name]))
        # Of lists that share a type variable, a complex one decides, else one of floats, and so on.
        for name in sorted(plain, key=lambda n: "cfuib".index(arrays[n].dtype.kind)):
            own = element_type(arrays[name])
            if name in self.elements:
                element, default = self.elements[name], settled(own, is_weak=True)
                default = dtypes.COMPLEX.get(element, default) if own.is_complex else default
                dtype = types.setdefault(element, default)
            else:
                dtype = dtypes.wider_float(F64, own)
            if dtype is I64 and own.is_integer:
                dtype = own
            arrays[name] = adopt(name, given[name], dtype, self.span)
        return arrays

    def attribute(self, name: str, value: Any) -> Attribute:
        span = self.attributes[name].name.span
        if value is not None and (self.kinds[name] == "type" or isinstance(value, np.dtype | type)):
            return _type(name, value, span)
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple | range):
            rows = (item if isinstance(item, list | tuple) else [item] for item in value)
            return tuple(_number(name, item, span) for row in rows for item in row)
        number = _number(name, value, span)
        return float(number) if self.kinds[name] == "float" and type(number) is int else number


def float_names(arrays: Mapping[str, AnyArray]) -> list[str]:
    return [name for name, array in arrays.items() if element_type(array).is_float]


def _number(name: str, value: Any, span: Span) -> bool | int | float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not I64.range[0] <= int(value) <= I64.range[1]:
            raise ShapeError(f"the attribute `{name}` does not fit in 64 bits: {value}", span)
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise ShapeError(f"the attribute `{name}` cannot be of type {type(value).__name__}", span)


def _type(name: str, value: Any, span: Span) -> DType:
    if isinstance(value, np.dtype | type):
        value = np.dtype(value).name
    known = dtypes.BY_NAME | dtypes.BY_NUMPY_NAME
    if not isinstance(value, str) or value not in known:
        note = f"the element types are {', '.join(dtypes.BY_NAME)}"
        raise ShapeError(f"the attribute `{name}` must be a type, not {value!r}", span, note=note)
    return known[value]


def dtype_of(number: bool | int | float) -> DType:
    return BOOL if isinstance(number, bool) else I64 if isinstance(number, int) else F64
