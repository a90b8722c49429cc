import re
import runpy
import sys
import types

import numpy as np
import pytest
from support import ROOT, TARGET, job_of, jobs, op, shaped

from einsmith.backends.stages import lowering_stages
from einsmith.frontend.ir import nodes, program
from einsmith.lowering.loop_ir import loops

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


def test_the_walk_through_shows_what_the_compiler_prints():
    page = (ROOT / "docs" / "internals.md").read_text("utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    f, inputs = op(blocks.pop("ein")), (shaped(1000, 16), shaped(32768, dtype=np.int64))
    stages = lowering_stages(job_of(f, *inputs), TARGET, None, {})
    stages["backward"] = lowering_stages(jobs(f, *inputs)[1], TARGET, None, {})["ir"]
    assert blocks == {name: stages[name]() for name in blocks} and len(blocks) == 5


def test_every_node_of_both_irs_is_defined():
    page = (ROOT / "docs" / "ir.md").read_text("utf-8")
    for module in (nodes, program, loops):
        own = [c for c in vars(module).values() if getattr(c, "__module__", "") == module.__name__]
        names = {c.__name__ for c in own if isinstance(c, type)} - {"Expr", "_Part"}
        assert {name for name in names if not re.search(rf"`{name}\b", page)} == set()
