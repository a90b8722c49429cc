#!/usr/bin/env bash
# Packs the bundle's archive named $1 into the file $3, working in the folder $2.
# The wheels of llvmlite and libNVVM are nearly 60 MiB each. Without what einsmith does not use, and
# packed by xz, the two fit in that together.
set -euo pipefail
folder=$2/$1 effort=preset=6
rm -rf "$folder"
install() { python -m pip install --quiet --no-compile --target "$folder" "$@"; }
pinned() { grep -m1 -oE "\"$1[<=>][^\";]*" pyproject.toml | tr -d '"'; }

case $1 in
packages)
    install "$2"/stand-in/pycuda-*.whl pytest \
        "$(pinned lark)" "$(pinned platformdirs)" "$(pinned rich)"
    rm -rf "${folder:?}/bin"
    strip "$folder"/pycuda/*.so
    ;;
llvmlite)
    install "$(pinned llvmlite)"
    strip "$folder/llvmlite/binding/libllvmlite.so"
    effort=preset=4,mf=hc4,depth=12,nice=32 # The thorough search would take minutes.
    ;;
nvvm)
    install "$(pinned nvidia-nvvm)"
    rm -r "$folder/nvidia/cu13/nvvm/bin"
    ;;
esac
tar -C "$folder" -c . | xz --threads=1 --x86 --lzma2="$effort,dict=16MiB" > "$folder.tar.xz"
mv "$folder.tar.xz" "$3"
rm -r "$folder"
