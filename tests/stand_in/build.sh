#!/usr/bin/env bash
# Builds the stand-in driver, and pycuda against it, into the folder $1. Needs g++ and a CUDA toolkit.
# pycuda's wheel stays there, and works with a real driver too. $2 is the level of optimisation.
set -euo pipefail
python=$(command -v python) cuda=${CUDA_HOME:-/usr/local/cuda} here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"

# pycuda links against the whole driver. What the stand-in lacks reports CUDA_ERROR_NOT_SUPPORTED.
{ cc -E "$cuda/include/cuda.h" | grep -oE '\bcu[A-Z]\w*'; echo cuProfiler{Initialize,Start,Stop} | tr ' ' '\n'; } |
    sort -u | sed 's/.*/__attribute__((weak)) int &() { return 801; }/' > rest.c
cc -shared -fPIC -I"$cuda/include" -Wl,-soname,libcuda.so.1 -o libcuda.so.1 "$here/libcuda.c" rest.c
ln -sf libcuda.so.1 libcuda.so

if [ ! -d pycuda ]; then
    "$python" -m pip download --quiet --no-deps --no-binary pycuda --no-build-isolation pycuda
    mkdir -p source && tar -xf pycuda-*.tar.gz -C source --strip-components 1
    cat > source/siteconf.py <<CONF
CUDA_ROOT = "$cuda"
CUDA_ENABLE_CURAND = CUDA_ENABLE_GL = False
CUDADRV_LIB_DIR = ["$PWD"]
CUDADRV_LIBNAME = ["cuda"]
CXXFLAGS = ["${2:--O0}", "-g0"]
CONF
    "$python" -m pip wheel --quiet --no-deps --no-build-isolation ./source
    "$python" -m pip install --quiet --no-compile --target . pycuda-*.whl
fi
