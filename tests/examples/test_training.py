import importlib

import pytest
from support import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_the_demo_reaches_97_percent(example, capsys):
    assert example("digits").main() >= 0.97
    assert capsys.readouterr().out.count("held-out accuracy") == 12


@pytest.mark.full
def test_ctc_learns_to_read(example):
    assert example("read_digits").main() >= 0.85


def test_soft_dtw_recovers_the_pulse(example):
    plain, warped = example("soft_dtw").main()
    assert plain < 0.4 and 0.8 < warped < 1.2


def test_the_transformer_learns_step_for_step_with_its_twin(example):
    pytest.importorskip("torch")
    module = example("transformer")
    sizes = module.Sizes(batch=3, length=40, width=32, heads=2, hidden=48, layers=2)
    steps = [module.trainer(ops, sizes) for ops in (module.EINSMITH, module.PyTorch)]
    ours, theirs = ([step() for _ in range(40)] for step in steps)
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[-1] < ours[0] - 1
