"""The name under which older pickles find the function that makes a named tuple of outputs."""

from einsmith._dispatch.outputs import result

__all__ = ["result"]
