#!/usr/bin/env bash
# format.sh [PATH...] lays out all C++ and Python, or the files under the paths, in place.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

on_files() { xargs --no-run-if-empty --delimiter '\n' "$@"; }

prepare_python_tools
files_named '*.[ch]' "$@" | on_files clang-format-22 -i
files_named '*.cpp' "$@" | on_files clang-format-22 -i
files_named '*.py' "$@" | on_files build/venv/bin/ruff check --quiet --select I --fix
files_named '*.py' "$@" | on_files build/venv/bin/ruff format --quiet
