#!/usr/bin/env bash
# check-collisions.sh [PATH...] shows the file-local names that collide when a target is compiled as
# one unit, for every target or for those with a file under the paths. It generates no code.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

for path; do [[ -e $path ]] || fail "there is no $path; give paths from the top of the checkout"; done
scripts/build.sh configure
JOBS=$JOBS scripts/cxx_units.py syntax "$@"
