"""Lowering for a GPU. A task is a thread block, and a vector is one thread's wide access.

`lower` drives it, and `tiling` is the cost model for fusion. A nest becomes loops in `elementwise`,
`reduction` or `assertions`. A contraction, which `reuse` finds, becomes a kernel in `product`, out
of `panels` in shared memory and `tiles` in registers.
"""
