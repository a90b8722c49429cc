import re
import runpy
import sys
import types

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_python_examples_run(page, monkeypatch):
    text = page.read_text("utf-8")
    for target in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dynamo imports it by its name.
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        for framework in re.findall(r"^import (torch|jax|onnx)$", example, re.MULTILINE):
            pytest.importorskip(framework)
        exec(example, vars(module))


def test_the_library_page_is_current():
    generate = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generate["PAGE"].read_text("utf-8") == generate["page"](), "run docs/generate.py"
