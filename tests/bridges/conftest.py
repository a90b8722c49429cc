import pytest


@pytest.fixture(autouse=True)
def poisoned_tensors(request):
    """In this mode PyTorch fills every empty tensor with NaN, and so an op's fresh results."""
    if (torch := getattr(request.module, "torch", None)) is None:
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
