"""An ONNX backend. It translates a graph into one op, which is fused and differentiable."""

from einsmith.onnx._backend import Model, is_compatible, prepare, run_model, supports_device
from einsmith.onnx._values import UnsupportedError

__all__ = ["Model", "UnsupportedError", "is_compatible", "prepare", "run_model", "supports_device"]
