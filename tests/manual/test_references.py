"""The manual's links, generated pages and listings agree with the code."""

import re
import runpy

import numpy as np
import pytest
from manual_support import PAGES, blocks, prose
from support import ROOT, TARGET, job_of, jobs, op, shaped

from einsmith.backends.stages import lowering_stages
from einsmith.frontend.ir import nodes, program
from einsmith.lowering.loop_ir import loops


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    # Code such as `sum[k](x)` looks like a link.
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_files_that_the_pages_on_the_compiler_name_exist():
    """A page may give only the end of a path."""
    folders = ("api", "backends", "benchmarks", "dsl", "frontend", "lowering", "tests")
    files = "".join(f"{path}\n" for folder in folders for path in (ROOT / folder).rglob("*.*"))
    for name in ("internals", "passes", "ir", "runtime", "gpu-backend"):
        named = re.findall(r"`([\w/]+\.(?:py|ll|h))`", prose(ROOT / "docs" / f"{name}.md"))
        assert named and [path for path in named if f"/{path}\n" not in files] == []


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in prose(PAGES[0])] == []


def test_the_library_page_is_current():
    generate = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generate["PAGE"].read_text("utf-8") == generate["page"](), "run docs/generate.py"


def test_the_walk_through_shows_what_the_compiler_prints():
    page = ROOT / "docs" / "internals.md"
    # A block with a comment on its stage is an example of its own, for `test_listings.py`.
    shown = {kind: text for kind, text in blocks(page) if "# stage" not in text}
    f, inputs = op(shown.pop("ein")), (shaped(1000, 16), shaped(32768, dtype=np.int64))
    stages = lowering_stages(job_of(f, *inputs), TARGET, None, {})
    stages["backward"] = lowering_stages(jobs(f, *inputs)[1], TARGET, None, {})["ir"]
    assert shown == {name: stages[name]() for name in shown} and len(shown) == 5


def test_every_node_of_both_irs_is_defined():
    page = (ROOT / "docs" / "ir.md").read_text("utf-8")
    for module in (nodes, program, loops):
        own = [c for c in vars(module).values() if getattr(c, "__module__", "") == module.__name__]
        names = {c.__name__ for c in own if isinstance(c, type)} - {"Expr", "_Part"}
        assert {name for name in names if not re.search(rf"`{name}\b", page)} == set()
