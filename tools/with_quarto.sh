#!/usr/bin/env bash
# Run a command with Quarto on PATH: the machine's own, or conda-forge's in QUARTO_ENV (default .quarto-env).
set -euo pipefail

if command -v quarto >/dev/null; then
    exec "$@"
fi
if ! command -v micromamba >/dev/null; then
    echo "Building the manual needs quarto, or micromamba to install it, and neither is on PATH. Install one." >&2
    exit 1
fi
prefix=$(realpath -m "${QUARTO_ENV:-$(dirname "$0")/../.quarto-env}")
if [[ ! -x $prefix/bin/quarto ]]; then
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge quarto
fi
# conda-forge's build finds its parts through variables that activation sets, so its bin on PATH is not enough.
exec micromamba run --prefix "$prefix" "$@"
