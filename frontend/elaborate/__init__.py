"""An op and the types of its arguments to a tensor program.

This is partial evaluation: packs, tuples, calls and `if` are worked out here, and none is left.
"""
