"""Finds the manual's commands, and says how a test runs each and knows that it did its job."""

import os
import re
from typing import NamedTuple

from manual_support import blocks, prose
from support import ROOT

_PROGRAMS = "apt|apt-get|cc|code|einsmith|git|make|npm|npx|pip|pygmentize|pytest|python3?|source|…"
_PATHS = r"(\.[\w-]*|tests)/\S+|\S+\.(py|sh)"
_COMMAND = re.compile(rf"(\w+=\S+ )*({_PROGRAMS}|{_PATHS}) [^=]")

EXAMPLES = {
    r"^… ": ".venv/bin/python tests/fuzz 0:3 ",
    r"^(benchmarks/)?(\w+\.py)": r"python benchmarks/\2",
    r"^einsmith (?!lsp)\w+$": r"\g<0> --help",
    r"^(einsmith \w+) …": r"\1 FILE OP ARGS",
    r"\[WORKLOAD…\]": "softmax",
    r"\[--group NAME\]": "--group streaming",
    r"\[--peers …\]": "--peers eager",
    r"\[--chart FILE\]": "--chart chart.svg",
    r"FILE ([a-z_]+) ": r"\1.ein \1 ",
    r"FILE…?": "examples/tour.ein",
    r"OP ARGS|(?<=std )NAME": "softmax x='f32[4,8]'",
    r"--stage (STAGE|NAME)": "--stage loops",
}
"""What takes the place of the placeholders in a synopsis, in this order."""


def _is_command(code):
    """The name of a script stands for running it."""
    if code.startswith(".venv") or not os.path.isfile(path := ROOT / code):
        return bool(_COMMAND.match(code))
    is_benchmark = code.startswith("benchmarks/") and "__main__" in path.read_text("utf-8")
    return is_benchmark or os.access(path, os.X_OK)


def in_blocks(page):
    """The commands of each block, without comments."""
    texts = (re.sub(r"(?m)(^|\s+)#.*|\\\n", "", text) for text in blocks(page, "sh"))
    return [tuple(filter(None, text.splitlines())) for text in texts]


def in_text(page):
    found = (" ".join(code.split()) for _, code in re.findall(r"(?s)(`+)(.+?)\1", prose(page)))
    for command in filter(_is_command, found):
        for placeholder, example in EXAMPLES.items():
            command = re.sub(placeholder, example, command)
        yield command


class Rule(NamedTuple):
    prints: str = ""
    """A pattern that the output must have."""
    then: str = ""
    """A command that fails unless this one did its job."""
    form: str = "{}"
    """The line that runs, with the command's own text at the braces."""
    after: tuple[str, ...] = ()
    """The commands that the manual has the reader run first."""
    needs: tuple[str, ...] = ()
    """Keys of `PROBES`."""
    verdict: str = ""
    """A pattern for a failure that the command reports on purpose, as of a time that it measured."""


_CI_PACKAGES = " ".join(re.findall(r"packages\+?=\((.*)\)", (ROOT / ".ci/run").read_text("utf-8")))
GPU, TOOLKIT, CI = "a GPU", "g++ and a CUDA toolkit", "the Debian packages of `.ci/run`"
PROBES = {
    GPU: "nvidia-smi -L",
    TOOLKIT: "g++ --version && test -f /usr/local/cuda/include/cuda.h",
    # Without them `.ci/run` would install them, which no test should do to a machine.
    CI: f"dpkg -s {_CI_PACKAGES}",
    "cuRAND": "echo '#include <curand.h>' | nvcc -x c++ -E -",
    "Python 3.12": "python3.12 --version",
    "Node.js": "npm --version",
    "VS Code": "code --version",
    "llvm-mca-22": "llvm-mca-22 --version",
    "Bochs": "command -v bochs",
    "cc": "cc --version",
}
"""For each thing that a machine may lack, a command that succeeds if it is there."""

_HELLO = '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"capabilities":{ }}}'
_GREET = f"printf 'Content-Length: {len(_HELLO)}\\r\\n\\r\\n{_HELLO}' | "

QUICK = {
    r"einsmith lsp": Rule("hoverProvider", form=_GREET + "{}"),
    r"einsmith .*": Rule(),
    r"cc .*": Rule(then="./a.out"),
    r"pygmentize .*": Rule("softmax"),
}
"""These run in every test run, with the einsmith that is being tested."""

PASSED = r"= \d+ passed(, \d+ (deselected|warnings?))* in "
LINTED = r"(?s)Success: no issues found.* kept, 0 broken"
FUZZED = r"[1-9]\d* passed in a row\. Failed: none"
ROW = r"(?m)^\| .* \| [\d.]+ \|"
FIGURES = r"\d\.\d\d +\d+\.\d\d"

_ONE_TEST = "PYTEST_ADDOPTS='tests/examples/test_tour.py -k round_through' "
_ONE_CASE = "EINSMITH_BENCH_CASES=1 "
_ORACLE, _PEERS, _FUZZER = ("make oracle",), ("make peers",), ("make oracle", "make mlir")
_PTX = "CUDA_HOME=/nowhere einsmith emit std softmax x='f32[4,8]' --stage ptx | grep -F .entry"
_TENSOR = (
    "import einsmith as es, torch; es.std.softmax(torch.ones(3, requires_grad=True))[0].backward()"
)
# pycuda links with a driver. Without optimisation it builds in a fraction of the time.
_DRIVER = '"$CHECKOUT/.venv/stand-in"'
_BUILD_PYCUDA = f"LIBRARY_PATH={_DRIVER}:$LIBRARY_PATH CFLAGS=-O0 CXXFLAGS=-O0 {{}}"
_USE_PYCUDA = (
    f"LD_LIBRARY_PATH={_DRIVER}:$LD_LIBRARY_PATH PYTHONPATH=tests/stand_in python -c "
    "'import plugin, numpy, einsmith as es; assert numpy.asarray(es.std.sum(es.to_gpu(numpy.ones(5)))) == 5'"
)


def _tests(expression, **others):
    return Rule(PASSED, form=f"PYTEST_ADDOPTS=\"-k '{expression}'\" {{}}", **others)


def _one_case(prints=ROW, after=_PEERS, **others):
    return Rule(prints, form=_ONE_CASE + "{}", after=after, **others)


SLOW = {
    # Installing. A script that has one of these lines gets a virtual environment of its own.
    r"pip install \.": Rule(then="einsmith list std | grep softmax"),
    r"pip install '\.\[torch\]'": Rule(
        then=f"cd / && python -c '{_TENSOR}' && pygmentize -L lexers | grep -F '*.ein'"
    ),
    r"pip install '\.\[lsp\]'": Rule(then=_GREET + "einsmith lsp | grep hoverProvider"),
    r"pip install '\.\[mlir\]'": Rule(then="einsmith run std softmax x='f32[4]' --backend mlir"),
    r"pip install '\.\[gpu-static\]'": Rule(then=_PTX),
    r"pip install \. 'nvidia-nvvm==[\d.*]+'": Rule(then=_PTX),
    r"pip install 'nvidia-nvvm==[\d.*]+'": Rule(then=_PTX, after=("pip install .",)),
    r"pip install '\.\[cuda\]'": Rule(
        then=_USE_PYCUDA,
        form=_BUILD_PYCUDA,
        after=("make test-stand-in",),
        needs=(TOOLKIT, "cuRAND"),
    ),
    # pycuda by hand.
    r"pip install setuptools[\w ]*": Rule(),
    r"pip download .* pycuda": Rule(then="ls pycuda-*.tar.gz"),
    r"tar -xf pycuda-.*": Rule(then="ls configure.py"),
    r"python configure\.py .*": Rule(then="grep 'CURAND = False' siteconf.py"),
    r"pip install --no-build-isolation \.": Rule(
        then=f"cd \"$CHECKOUT\" && pip install '.[cuda]' && {_USE_PYCUDA}",
        form=_BUILD_PYCUDA,
        after=("make test-stand-in",),
        needs=(TOOLKIT,),
    ),
    # The extension for VS Code.
    r"cd [\w/.]+": Rule(),
    r"npm install": Rule(then="ls node_modules/vscode-languageclient", needs=("Node.js",)),
    r"npx @vscode/vsce package .*": Rule(
        then="python3 -m zipfile -l *.vsix | grep vscode-languageclient/node.js", needs=("Node.js",)
    ),
    r"code --install-extension .*": Rule(
        "successfully installed",
        form='VSCODE_EXTENSIONS="$PWD/extensions" {}',
        needs=("Node.js", "VS Code"),
    ),
    # Setting up, examples and generated files.
    r"source \.venv/bin/activate": Rule(
        r"\.venv$", form='{} && printf "$VIRTUAL_ENV"', after=_ORACLE
    ),
    r"make oracle": Rule(then=".venv/bin/python -c 'import jax, onnx, torch'"),
    r"make mlir": Rule(then=".venv/bin/python -c 'import iree.runtime'"),
    r"make peers": Rule(then=".venv/bin/pip show optax"),
    r"make demo": Rule(r"held-out accuracy 9\d"),
    r"make -C examples/c": Rule(r"are right, 9\d", after=("make demo",), needs=("cc",)),
    r"\.venv/bin/python examples/read_digits\.py": Rule(r"right [89]\d", after=("make demo",)),
    r"python docs/generate\.py": Rule(
        form="rm docs/stdlib.md && {}", then="git diff --exit-code", after=_ORACLE
    ),
    r"python editors/vscode/generate\.py": Rule(
        form="rm editors/vscode/ein.tmLanguage.json && {}",
        then="git diff --exit-code",
        after=_ORACLE,
    ),
    # Tests.
    r"make lint": Rule(LINTED),
    r"make test": Rule(PASSED, form=_ONE_TEST + "{}"),
    r"\.ci/run": Rule(f"{LINTED}.*{PASSED}", form=_ONE_TEST + "{}", needs=(CI,)),
    r"make test-stand-in": _tests("round_through", needs=(TOOLKIT,)),
    r"make test-full": Rule(f"(?s){PASSED}.*{PASSED}", form=_ONE_TEST + "{}", needs=(TOOLKIT,)),
    r"make test-large": _tests("test_creation"),
    r"make test-mlir": _tests("test_early_exit_holds", needs=(CI,)),
    r"make test-export": _tests("test_the_contract_elsewhere and armv8", needs=(CI,)),
    r"make test-avx512": _tests("test_a_planted_fault", needs=("Bochs",)),
    r"make test-manual": _tests("test_the_quick_ones and pygmentize"),
    r"\.venv/bin/python -m pytest tests/.*": Rule(PASSED),
    r"pytest -m pitfall": Rule(
        PASSED, form="PYTEST_ADDOPTS=tests/backends/test_vectors.py {}", after=("make test",)
    ),
    r"tests/arm_python\.sh": Rule(
        PASSED,
        form="{} -m pytest tests/examples/test_tour.py -k 'round_through and cpu'",
        needs=(CI,),
    ),
    # The fuzzers.
    r"make fuzz": Rule(FUZZED, form="PROGRAMS=0:4 {}"),
    # One program cannot find all twenty faults.
    r"make fuzz-faults": Rule(r"found after 1", form="PROGRAMS=1 {}", verdict=r"of 20 found"),
    r"make fuzz-sources": Rule(PASSED, form="BATCHES=0:1 {}"),
    r"\.venv/bin/python tests/fuzz \S+ --show": Rule(r"op f\(", after=_FUZZER),
    r"\.venv/bin/python tests/fuzz \S+ --gpu": Rule(
        FUZZED, after=(*_FUZZER, "make gpu"), needs=(GPU,)
    ),
    r"\.venv/bin/python tests/fuzz .*": Rule(FUZZED, after=_FUZZER),
    # GPUs.
    r"make gpu": Rule(PASSED, form=_ONE_TEST + _ONE_CASE + "{}", needs=(GPU,)),
    r"make gpu-bundle.*": Rule(
        r"takes \d+ KiB", form="PYCUDA_OPTIMISATION=-O0 {}", needs=(TOOLKIT, "Python 3.12")
    ),
    r"make test-gpu-bundle": Rule(
        r"smoke: \d+ passed", form="PYCUDA_OPTIMISATION=-O0 {}", needs=(TOOLKIT, "Python 3.12")
    ),
    r"\.gpu-bundle/run .*": Rule(r"\d+ passed", needs=(GPU,)),
    # Benchmarks.
    r"make bench": _one_case(r"(?s)`batch_dot` \| \d.*_small` \| \d.*the example \| \d", ()),
    r"python benchmarks/race\.py --small": Rule(r"small: \d", after=_PEERS),
    r"python benchmarks/race\.py .*--chart chart\.svg": Rule(
        ROW, then="grep softmax chart.svg", after=_PEERS
    ),
    r"python benchmarks/(early_exit|functions)\.py": Rule(ROW, after=_PEERS),
    r"python benchmarks/(scans|sorting)\.py": Rule(FIGURES, after=_PEERS),
    r"python benchmarks/complex_numbers\.py": Rule(r"diagonal .* ms", after=_PEERS),
    r"python benchmarks/optimizer\.py": Rule(r"(?s)transformer.*speed-up \d", after=_PEERS),
    r"python benchmarks/arm_static\.py --mca llvm-mca-22": Rule(
        ROW, after=_PEERS, needs=("llvm-mca-22",)
    ),
    r"python benchmarks/(race|training|long_scans|resnet|explain)\.py.*": _one_case(),
    r"python benchmarks/overheads\.py": _one_case(r"generic / specialised: \d"),
    r"python benchmarks/scaling\.py": _one_case(verdict="more than 12 times"),
    r"python benchmarks/export\.py": _one_case(verdict="times the JIT's time", needs=("cc",)),
    r"python benchmarks/gallery\.py": _one_case(then="! git diff --quiet docs/gallery.md"),
    r"python benchmarks/mlir_race\.py": _one_case(after=("make mlir",)),
    r"python benchmarks/gpu_static\.py": _one_case(after=("pip install '.[gpu-static]'",)),
    r"python benchmarks/gpu_race\.py": _one_case(after=("make gpu",), needs=(GPU,)),
}
"""These run in `make test-manual`. The first pattern that matches the whole command decides."""


def rule_of(command, rules=QUICK | SLOW):
    return next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, command)), None)
