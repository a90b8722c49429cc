import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

FOLDERS = ("api", "backends", "dsl", "frontend", "lowering", "stdlib_ops")


def sources(folder):
    return [p for p in (ROOT / folder).rglob("*") if p.is_file() and "__pycache__" not in p.parts]


def test_the_wheel_holds_every_source_file_and_runs_from_any_folder(tmp_path):
    shutil.copytree(
        ROOT, tmp_path / "tree", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
    )
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run(
        [sys.executable, "-c", build], cwd=tmp_path / "tree", check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    paths = (p.relative_to(ROOT).as_posix() for folder in FOLDERS for p in sources(folder))
    assert names == {f"einsmith/{path.removeprefix('api/')}" for path in paths}
    line = "run std batch_dot a=f32[32,128,768] b=f32[32,128,768] transpose_b=true --grad a,b"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-m", "einsmith", *line.split()], cwd=tmp_path, env=environment, text=True
    )
    assert "y: f32[32, 128, 128]" in printed and "d_b: f32[32, 128, 768]" in printed


def test_importing_leaves_the_slow_dependencies_alone():
    script = "import sys, einsmith; print({'lark', 'llvmlite', 'ml_dtypes', 'opt_einsum', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
