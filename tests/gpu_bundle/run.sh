#!/usr/bin/env bash
# The bundle's command. It tests the checkout that the bundle lies in, or else the bundle's copy.
set -euo pipefail
bundle=$(cd "$(dirname "$0")" && pwd)
tree=$(dirname "$bundle")
if [ ! -f "$tree/tests/gpu_bundle/run.sh" ]; then
    tree=$(mktemp -d)
    trap 'rm -r "$tree"' EXIT
    tar -C "$tree" -xzf "$bundle/source.tar.gz"
fi
PYTHONPATH=$tree/tests${PYTHONPATH:+:$PYTHONPATH} "${PYTHON:-python3}" -m gpu_bundle --bundle "$bundle" "$@"
