"""Unpacks what this machine lacks, and says how the machine differs from what einsmith is tested on."""

import functools
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
import tomllib
from pathlib import Path

_SHOWN = ("numpy", "torch", "triton", "jax", "cupy-cuda13x", "cupy-cuda12x", "pytest")
_FIND_NVVM = "from einsmith.backends.cuda import nvvm; print(nvvm._library()[1])"


def prepare(bundle: Path, tree: Path, site: Path) -> tuple[dict[str, str], list[str]]:
    """Installs into `site`. Gives the workers' environment, and the lines that head the report."""
    project = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(tree / folder, site.joinpath(*package.split(".")), dirs_exist_ok=True)
    paths = [site, tree / "tests", tree / "benchmarks", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "EINSMITH_CACHE_DIR": str(site / "cache"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # Otherwise the first worker to use JAX would take most of the GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    python = functools.partial(_output, sys.executable, "-c", environment=environment)
    versions = [f"{name} {version}" for name in _SHOWN if (version := _version(name))]
    gpus = _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")[1]
    lines = [f"GPU: {gpus}", f"Python {platform.python_version()}, {', '.join(versions)}"]
    added = ", ".join(_add_missing(bundle, site)) or "no packages"
    lines += textwrap.wrap(f"From the bundle: {added}", 150)

    # The IR depends on the version of LLVM, so another llvmlite will not do.
    _unpack(bundle / "llvmlite.tar.xz", site)
    ours = next(importlib.metadata.distributions(name="llvmlite", path=[str(site)])).version
    lines.append(f"llvmlite: the bundle's {ours}; the machine has {_version('llvmlite') or 'none'}")
    # A second `nvidia` folder could hide the first from JAX, so the machine's libNVVM goes first.
    found, library = python(_FIND_NVVM)
    if not found and (archive := bundle / "nvvm.tar.xz").exists():
        _unpack(archive, site)
        found, library = True, "that of the bundle"
    lines.append(f"libNVVM: {library}" if found else "WARNING: libNVVM is missing")

    lines += _differences(project["project"])
    for module in ("einsmith, lark, llvmlite.binding, ml_dtypes, opt_einsum", "pycuda.driver"):
        imported, error = python(f"import {module}")
        lines += [] if imported else [f"WARNING: `import {module}` fails: {error}"]
    return environment, lines


def _output(*command: str, environment: dict[str, str] | None = None) -> tuple[bool, str]:
    """Whether it succeeded, and its last line."""
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    text = done.stdout + done.stderr if done.returncode else done.stdout
    return not done.returncode, text.strip().rpartition("\n")[2]


def _version(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|xz") as contents:
        contents.extractall(folder, filter="data")


def _add_missing(bundle: Path, site: Path) -> list[str]:
    """The machine's own packages stay in use, as its frameworks may need those very versions."""
    _unpack(bundle / "packages.tar.xz", spare := site / "spare")
    added = []
    for package in list(importlib.metadata.distributions(path=[str(spare)])):
        if not _version(package.name):
            added.append(package.name)
            for name in {file.parts[0] for file in package.files} - {".."}:
                (spare / name).rename(site / name)
    return sorted(added)


def _differences(project: dict) -> list[str]:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    extras, lines = project["optional-dependencies"], []
    for requirement in project["dependencies"] + extras["torch"] + extras["jax"]:
        name, least = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
        if name != "llvmlite" and (own := _version(name)) and numbers(own) < numbers(least):
            lines.append(f"WARNING: einsmith needs {requirement}, and the machine has {own}")
    tested = next(r.removeprefix("torch==") for r in extras["oracle"] if r.startswith("torch=="))
    if not (own := _version("torch")):
        lines.append("WARNING: PyTorch is missing, and the race needs it")
    elif numbers(own) != numbers(tested):
        lines.append(
            f"NOTE: einsmith is tested with PyTorch {tested}, not {own}. If the smoke test fails "
            "with tensors on the CPU too, suspect the version and not the GPU"
        )
    return lines
