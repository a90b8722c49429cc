"""The bridge to PyTorch, and modules that are built on einsmith.

Ops take tensors without this import. A process needs it to load a saved graph that holds an op.
"""

from einsmith.torch import _einsum, _library  # noqa: F401  They register the custom ops.
from einsmith.torch._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
