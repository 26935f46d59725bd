import pytest


@pytest.fixture(autouse=True)
def _seeded_on_qnnpack(monkeypatch):
    """qnnpack is in every build, and unlike fbgemm it never saturates a sum of two products."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    torch.manual_seed(0)
    with torch.no_grad():
        yield
