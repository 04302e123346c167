#!/usr/bin/env bash
# On Debian for x86-64: builds for Arm, and under emulation checks the saved cases' input bits and runs short gates.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$PWD/build-arm
libraries=$build/libraries
scripts/install-system.sh g++-aarch64-linux-gnu qemu-user cmake ninja-build ccache

# Unpacked and not installed, so that the system needs no second architecture.
if [[ ! -d $libraries/usr ]]; then
  mkdir -p "$libraries"/lists/partial
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Lists="$libraries/lists"
    -o Dir::State::status=/dev/null -o Dir::Cache="$libraries" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  (cd "$libraries" && "${apt[@]}" download libeigen3-dev librapidcheck-dev libcli11-dev nlohmann-json3-dev \
    libgtest-dev libgmock-dev libfmt-dev '?name(^libfmt[0-9]+$)')
  for package in "$libraries"/*.deb; do dpkg --extract "$package" "$libraries"; done
fi

# The code that makes the inputs keeps its -O3 (cmake/Bundles.cmake).
cmake -G Ninja -B "$build" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_FIND_ROOT_PATH="$libraries" -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" \
  -DATTNCHECK_BUNDLES=ON -DATTNCHECK_CUDA=OFF -DATTNCHECK_PYTHON=OFF
cmake --build "$build" --target fuzz_test --parallel "${JOBS:-$(nproc)}"
aarch64-linux-gnu-gcc -shared -fPIC scripts/spawn_in_qemu.c -o "$build/spawn_in_qemu.so"

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu QEMU_SET_ENV=LD_PRELOAD=$build/spawn_in_qemu.so
export QEMU_PAGESIZE=65536  # as on GH200 and GB200 hosts
small=(--jobs "${JOBS:-$(nproc)}" --where q_len=1..40 --where kv_len=1..40 --where head_dim=1..40 --where batch=1..3
  --where heads=1..4)
qemu-aarch64 "$build/fuzz/fuzz_test" --gtest_filter='Inputs.*'
qemu-aarch64 "$build/attncheck" gate cpu --cases 300 "${small[@]}"
status=0
qemu-aarch64 "$build/attncheck" gate fault:head-dim-cap --fail-fast "${small[@]}" || status=$?
((status == 1))
echo "On Arm, the inputs have the same bits, a correct kernel passes and a wrong one fails."
