#!/usr/bin/env bash
# Puts MinIO, the S3 server that the tests and benchmarks run on loopback, in build/minio.
# Debian does not package it, so it comes from conda-forge.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

mkdir -p build
exec 9>build/minio.lock
flock 9
[[ -x build/minio/bin/minio ]] && exit
command -v micromamba >/dev/null ||
  fail "micromamba is missing, and installs MinIO from conda-forge; put it on PATH," \
    "or put a MinIO server of your own at build/minio/bin/minio"

step "Installing conda-forge's minio-server in build/minio"
rm -rf build/minio
micromamba create --quiet --yes --prefix "$PWD/build/minio" \
  --override-channels --channel conda-forge minio-server ||
  fail "micromamba could not install minio-server; mend what it reports, and try again"
