#!/usr/bin/env bash
# Usage: install-system.sh PACKAGE...
# Installs those of the Debian or Ubuntu packages that are missing. If none is, it touches nothing.
set -euo pipefail

is_present() {
  # A tool may come from anywhere; a library is known by its package.
  case $1 in
    g++ | make | cmake | ccache | git | python3) command -v "$1" >/dev/null ;;
    ninja-build) command -v ninja >/dev/null ;;
    *) [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]] ;;
  esac
}

missing=()
for package in "$@"; do
  is_present "$package" || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

if ! command -v apt-get >/dev/null; then
  echo "There is no apt-get here. Going on, in the hope that you have the likes of: ${missing[*]}"
  exit 0
fi

as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. Run as root: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi

echo "Installing the missing packages with apt-get: ${missing[*]}"
# One unreachable third-party source fails the update, though the lists that matter have arrived.
"${as_root[@]}" apt-get update -qq || echo "apt-get update failed; trying the package lists at hand."
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}"
