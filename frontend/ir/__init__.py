"""The tensor IR: its expressions, its statements and the algebra on them."""

from einsmith.frontend.ir import build, nodes

# `a + b` on expressions is `build.apply("add", a, b)`. The classes cannot import `build`, which is
# written in terms of them, so the two are tied together here.
nodes.Expr.apply = staticmethod(build.apply)
