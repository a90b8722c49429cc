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
