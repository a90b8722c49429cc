"""Syntax trees to the tensor IR, and the algebra and differentiation on that IR."""

# `nodes` and `build` refer to each other, and load only in this order.
from einsmith.frontend import nodes as nodes
