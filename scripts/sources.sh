#!/usr/bin/env bash
# Usage: sources.sh EXTENSION...
# Prints the project's files with those extensions, without needing git.
set -euo pipefail
cd "$(dirname "$0")/.."

for extension in "$@"; do
  find . \( -name '.?*' -o -path './build*' -o -name third_party \) -prune -o -type f -name "*.$extension" -print
done | sort
