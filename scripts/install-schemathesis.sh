#!/usr/bin/env bash
# Installs the pinned schemathesis, which the tests of the API run, and prints its path.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prepare_venv scripts/schemathesis-requirements.txt build/schemathesis
echo "$PWD/build/schemathesis/bin/schemathesis"
