"""The manual's commands run: the quick ones always, and the others in `make test-manual`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from export_support import run, tool
from manual_commands import PROBES, QUICK, in_blocks, in_text, rule_of
from manual_support import PAGES, blocks
from mlir_support import require
from support import ROOT

BLOCKS = {block: page for page in PAGES for block in in_blocks(page)}
SCRIPTS = BLOCKS | {
    (command,): page
    for page in PAGES
    for command in in_text(page)
    if not any(command in block for block in BLOCKS)
}
"""Each block, and each other command of the text, with its page."""


def is_quick(command):
    return rule_of(command, QUICK) is not None


class Shell:
    """Keeps its folder from command to command. The virtual environment `venv` is active."""

    def __init__(self, folder, venv):
        own = ("PYTEST_", "PYTHONPATH", "MAKE", "MFLAGS")
        self.folder = folder
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(own)}
        self.environment |= {"CHECKOUT": str(folder), "PATH": f"{venv}/bin:{os.environ['PATH']}"}

    def attempt(self, line):
        """Whether it succeeded, what it printed, and the folder that it ended in."""
        done = subprocess.run(
            ["bash", "-c", f"trap 'echo; pwd' EXIT; exec 2>&1; {line}"],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        printed, _, folder = done.stdout.rstrip().rpartition("\n")
        return done.returncode == 0, printed, folder

    def require(self, command):
        for need in rule_of(command).needs:
            if not self.attempt(PROBES[need])[0]:
                pytest.skip(f"`{command}` needs {need}")

    def run(self, command):
        rule = rule_of(command)
        succeeded, printed, self.folder = self.attempt(rule.form.replace("{}", command))
        print(f"$ {command}\n{printed}")
        assert succeeded or (rule.verdict and re.search(rule.verdict, printed)), command
        assert re.search(rule.prints, printed), command
        succeeded, printed, _ = self.attempt(rule.then)
        assert succeeded, f"{rule.then}\n{printed}"


def test_every_command_has_a_rule():
    """A new command needs a line in `manual_commands.py`."""
    assert [line for script in SCRIPTS for line in script if not rule_of(line)] == []


def test_the_slow_ones_name_targets_and_options_that_exist():
    """This catches most slips without waiting for `make test-manual`."""
    for words in (line.split() for script in SCRIPTS for line in script):
        if words[0] == "make":
            run("make", "-n", *words[1:], cwd=ROOT)
        elif words[0] == "python" and words[1].startswith("benchmarks/"):
            source = (ROOT / words[1]).read_text("utf-8")
            assert [w for w in words if w.startswith("--") and f'"{w}"' not in source] == []


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, marks=[] if script in BLOCKS else pytest.mark.sampled(2))
        for script in SCRIPTS
        if any(map(is_quick, script))
    ],
    ids="; ".join,
)
def test_the_quick_ones(script, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for source in blocks(SCRIPTS[script], "ein"):
        for name in re.findall(r"(?m)^op (\w+)", source):
            (tmp_path / f"{name}.ein").write_text(source, "utf-8")
    in_c = blocks(SCRIPTS[script], "c") * any(line.startswith("cc ") for line in script)
    if in_c:
        tool("cc")
        (tmp_path / "main.c").write_text(in_c[0])
    shell = Shell(tmp_path, sys.prefix)
    for command in filter(is_quick, script):
        for backend in re.findall(r"--backend (mlir|vulkan)", command):
            require(backend)
        shell.run(command)
    if in_c:
        # The second block has a function, and then statements that take the place of the call.
        function, statements = in_c[1].split("\n\n")
        changed = re.sub(r"int status = .*", statements, in_c[0])
        (tmp_path / "own.c").write_text(changed.replace("int main", f"{function}\nint main"))
        shell.run("cc -fopenmp own.c *.o -lm -lpthread")


@pytest.fixture(scope="module")
def copy(pytestconfig):
    """This checkout's files. What an earlier run has installed in the same folder stays."""
    folder = Path(pytestconfig.getoption("manual")).resolve() / "manual-copy"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    names = [name for name in os.fsdecode(listed).split("\0") if (ROOT / name).is_file()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    for arguments in (["init"], ["read-tree", "--empty"], ["add", "--", *names]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture
def checkout(copy):
    """Of what other commands made, only environments and caches, which take long, are left."""
    run("git", "restore", ".", cwd=copy)
    run("git", "clean", "-fdx", "--exclude=/.*", cwd=copy)
    return copy


def preparation(script):
    """What the reader has run before. One who types `einsmith` has installed it."""
    lines = ["pip install ."] * is_quick(script[0])
    return lines + [first for line in script if rule_of(line) for first in rule_of(line).after]


@pytest.mark.manual
@pytest.mark.parametrize("script", [s for s in SCRIPTS if not all(map(is_quick, s))], ids="; ".join)
def test_the_slow_ones(script, checkout, subtests):
    with tempfile.TemporaryDirectory() as fresh:
        installs = any(line.startswith("pip ") for line in (*preparation(script), *script))
        shell = Shell(checkout, fresh if installs else checkout / ".venv")
        for command in (script[0], *preparation(script)):
            shell.require(command)
        if installs:
            run(sys.executable, "-m", "venv", fresh)
        for command in preparation(script):
            shell.run(command)
        for command in script:
            with subtests.test(command):
                shell.require(command)
                shell.run(command)
