#!/usr/bin/env bash
# Usage: install-python.sh GROUP...
# Makes sure that .venv holds the packages of each scripts/requirements/GROUP.txt. If it does, it touches nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  scripts/install-system.sh python3
  # Debian ships Python without the module that puts pip into a new environment.
  python3 -c 'import ensurepip' 2>/dev/null || scripts/install-system.sh python3-venv
  echo "Creating .venv"
  python3 -m venv --clear .venv
fi

has_headers='import os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
.venv/bin/python -c "$has_headers" || scripts/install-system.sh python3-dev

# Little of PyTorch and JAX is ever imported, so compiling all of their modules would be wasted.
install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

for group in "$@"; do
  list=scripts/requirements/$group.txt
  # Without an index, pip succeeds only if all is there already.
  if ! install --no-index --requirement "$list" >/dev/null 2>&1; then
    echo "Installing into .venv: $(grep -v '^#' "$list" | xargs)"
    install --requirement "$list"
  fi
done
