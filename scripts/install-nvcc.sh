#!/usr/bin/env bash
# Prints the path of an nvcc. On a machine without one, it first installs NVIDIA's wheels into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v nvcc || command -v /usr/local/cuda/bin/nvcc; then exit 0; fi

scripts/install-python.sh nvcc >&2
toolkit=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13
# Wheels hold no symbolic links, and nvcc and CMake look for these two.
ln -sfn lib "$toolkit/lib64"
ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
echo "$toolkit/bin/nvcc"
