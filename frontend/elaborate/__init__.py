"""Elaboration: from an op and the types of its arguments to a tensor program.

It is partial evaluation. An interpreter runs over the syntax with all that is known before the op
runs: ranks, element types, attributes and symbolic sizes. Packs, tuples, calls and `if` are worked
out, and only arithmetic on elements is left behind. For an `x` of type `f32[4, 8]`:

    if rank(x) > 1 { y = sum(x[*i]) }   ->   y[]: f32 = sum[i < 4, i.1 < 8](x[i, i.1])
    else { y = x }

Whatever it asks about a size becomes a guard in `Sizes`, so one program serves every call that
would give the same answers.

    statements    the entry point; `definitions`, `scatters`, `scans`, `sliced_calls` with its
                  `slices`, and `gradient_rules` add statements to a `frame`
    signature     binds sizes and type variables to the arguments
    expressions   evaluates to `values` in a `scope`, with `arithmetic`, `integers`, `tuples`,
                  `random`, `reads` and `reducers`
    inference     finds the extents of indices, with `linked_ranges`; `ranges` makes the indices,
                  and `masked_ranges` turns some that data limits into masks
    checks        bounds checks, which travel with values until `assertions` makes them statements
"""
