"""The tools that show users what an op does, in the names and the lines of its source.

    nans       `op.find_nan`. `recording` keeps the values of a run, `blame` follows a NaN back
               through them, and `faults` words what it finds
    explain    `op.explain`. `work` counts what a kernel does, `lines` finds its source, `findings`
               says what holds it back, and `report` is the text and the table
    names      what of a program the user wrote, for both of those
    notebook   an op's highlighted source

`op.locals` is a transform of the op, `_definition/named.py`. No ordinary call imports any of this.
"""
