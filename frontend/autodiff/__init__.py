"""Differentiation, which maps the tensor IR into itself.

A gradient is an ordinary program. It is fused and tiled like any other, and it can be batched or
differentiated again. The design rests on one observation: the transpose of a read is a scatter-add.

    y[i] = sum[k](x[i + k] * w[k])

If the output has the cotangent `d_y`, then each evaluation of the read `x[i + k]` owes something to
one element of `d_x`. The chain rule on scalars says how much:

    d_x[i + k] += d_y[i] * w[k] for i, k

That is right for any subscripts, even those that come from data, so no rule knows of products,
convolutions or embeddings. But a scatter is slow: its updates may collide, and its readers must
wait for all of them. So we solve `i + k = j` for `i`, which makes it a gather again:

    d_x[j] = sum[k if 0 <= j - k < N](d_y[j - k] * w[k])

In reading order:

    partials   the derivative of each scalar operator
    adjoint    from one expression to a scatter-add for each read in it
    invert     from a scatter-add to a gather
    reverse    the sweep over a program's statements, scans and `grad` blocks included
    products   `prod`, which is rewritten before the sweep
    forward    forward mode, which is reverse mode twice
"""
