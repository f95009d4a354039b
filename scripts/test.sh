#!/usr/bin/env bash
# Builds everything twice, plain and sanitized, and runs the tests on both.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

unit_tests() {
  step "Unit tests in $1"
  ctest --test-dir "$1" --parallel "$JOBS" --output-on-failure --no-tests=error
}

# end_to_end_tests BUILD_DIR [PYTEST_ARGUMENT...]
end_to_end_tests() {
  step "End-to-end tests in $1"
  # Debian's own Python is the one that has the libnbd module.
  LAMELLA_BUILD=$PWD/$1 /usr/bin/python3 -m pytest tests/e2e --numprocesses "$JOBS" "${@:2}"
}

scripts/build.sh everything

# Tests often wait, and this build gets the time that they leave. As a job, it can be ended whole.
set -m
nice -n 19 scripts/build.sh sanitized </dev/null &>build/sanitize.log &
builder=$!
set +m
trap 'kill -- "-$builder" 2>/dev/null || true' EXIT

unit_tests build
end_to_end_tests build

step "Sanitized build"
wait "$builder" || { cat build/sanitize.log; fail "the sanitized build failed; see above"; }
trap - EXIT
cat build/sanitize.log
unit_tests build/sanitize
# The plain build has had the default engine.
LAMELLA_TEST_ENGINE=uring end_to_end_tests build/sanitize -m "not guest and not heavy"
