"""Lowering for a CPU. A task runs on one core, in explicit vectors.

After `splitting` has simplified its subscripts, each nest gets its loops in one of three ways:

    elementwise   no reduction; `peeling` takes the masks out of its interior
    inner_loop    vectors along a reduced axis, as for a dot product
    outer_loop    vectors along a kept axis, as for a matrix product, with `pack`,
                  `register_tile` and `outer_loop_cost`

`forms` records which of the last two a nest got, and `summation` blocks their reductions. `prepack`
rewrites the tensor IR beforehand, and `prefetch` and `streams` tune the finished loops for the
memory system.
"""
