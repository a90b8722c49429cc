"""Passes from the loop IR to itself, which leave an emitter nothing to decide.

`expand_reductions` must run before `mark_branches`, which then sees the selects in the new loops.
"""
