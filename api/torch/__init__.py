"""PyTorch modules that are built on einsmith. Ops themselves take tensors without this import."""

from einsmith.torch._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
