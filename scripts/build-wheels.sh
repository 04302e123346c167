#!/usr/bin/env bash
# Usage: build-wheels.sh [PYTHON_VERSION...]
# Builds manylinux wheels into dist/. That of 3.12 serves every later Python. ATTNCHECK_CUDA=OFF leaves out our CUDA kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

(($# > 0)) || set -- 3.12 3.11 3.10
machine=$(uname -m)
glibc=2.28  # as for PyTorch's wheels
tools=$PWD/build-manylinux-tools

if ! command -v micromamba >/dev/null; then
  echo "This needs micromamba, for a compiler that targets glibc $glibc: see docs/installing.md" >&2
  exit 1
fi

# Makes the environment NAME of these packages, unless an earlier run did.
environment() {
  [[ -e $tools/$1/complete ]] && return
  rm -rf "${tools:?}/$1"
  micromamba create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "${@:2}"
  touch "$tools/$1/complete"
}

libraries=(libeigen3-dev librapidcheck-dev libcli11-dev nlohmann-json3-dev libfmt-dev)
scripts/install-system.sh ccache "${libraries[@]}"
# In /usr they lie among the headers of this system's glibc, which the compiler must not see.
mkdir -p "$tools/libraries"
dpkg --listfiles "${libraries[@]}" | grep '^/usr/' | cut -c2- |
  tar -C / --create --no-recursion --ignore-failed-read --warning=none --files-from - | tar -C "$tools/libraries" --extract
export CMAKE_PREFIX_PATH=$tools/libraries/usr:$tools/libraries/usr/lib/$machine-linux-gnu/cmake

platform=linux-${machine/x86_64/64}
environment compiler "gxx_impl_$platform=13" "sysroot_$platform=$glibc" patchelf python=3.12 pip
"$tools/compiler/bin/pip" install --quiet 'auditwheel>=6'
export CC=$tools/compiler/bin/$machine-conda-linux-gnu-gcc CXX=$tools/compiler/bin/$machine-conda-linux-gnu-g++
# Else it writes its own folder into every binary, as a place to look for libraries.
sed -i 's/%{!static:-rpath [^}]*}//' "$tools"/compiler/lib/gcc/*/*/specs

export ATTNCHECK_CUDA=${ATTNCHECK_CUDA:-ON}
if [[ $ATTNCHECK_CUDA == ON ]]; then
  CUDACXX=${CUDACXX:-$(scripts/install-nvcc.sh)}
  export CUDACXX CUDAHOSTCXX=$CXX
fi

# Through ccache, each further Python compiles only the extension.
for version in "$@"; do
  environment "$version" "python=$version" pip
  rm -rf "$tools/unrepaired"
  "$tools/$version/bin/python" -m pip wheel --verbose --no-deps --wheel-dir "$tools/unrepaired" . \
    --config-settings build-dir="build-manylinux-$version" --config-settings cmake.define.ATTNCHECK_MANYLINUX=ON \
    --config-settings cmake.define.ATTNCHECK_QUICK_COMPILE=OFF
  # It adds libgomp under a name of its own, and fails if anything needs a newer glibc.
  PATH=$tools/compiler/bin:$PATH LD_LIBRARY_PATH=$tools/compiler/lib \
    auditwheel repair --plat "manylinux_${glibc/./_}_$machine" --only-plat --wheel-dir dist "$tools"/unrepaired/*.whl
done
