"""Nests, and the parts from which every target builds their loops.

A nest is the work of one stage over one tile, before its loops have an order or a vector width.

    kernels      turns a scheduled group into kernels
    tasks        divides its tiles among tasks
    tile_body    lists the nests of one tile, and gives them to a target's `worker`
    storage      maps each tensor to a buffer, and reads to loads
    from_stage   makes the nest of a stage
    windows      fits it to the columns that a mask leaves its rows
    nest         defines a nest, and splits and fuses its axes
    siblings     merges nests that load the same data

A target then picks loops for each nest, and builds them from these:

    vectors      loops in steps of whole vectors, with masked tails
    ragged       loop bounds from guards
    stores       the body of a nest without a reduction
    accumulate   the registers and the loops of a reduction
    assertions   the loops of a bounds check
"""
