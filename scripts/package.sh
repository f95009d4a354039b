#!/usr/bin/env bash
# package.sh [BUILD [OUT]] packs a finished build as a .deb, and python/ as a wheel.
# They go to OUT, by default build/packages.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

build=${1:-build}
out=${2:-$build/packages}
[[ -x $build/lamella ]] || fail "$build/lamella is missing; run make first"
version=$("$build/lamella" --version | cut -d ' ' -f 2)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
umask 022

# quietly COMMAND... shows the output only of a failure.
quietly() { "$@" &>"$scratch/log" || { cat "$scratch/log" >&2; fail "$1 failed; see above"; }; }

write_changelog() {
  local time
  time=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
  printf 'lamella (%s) unstable; urgency=medium\n\n  * %s\n\n -- %s  %s\n' "$version" \
    "The changes are in the git history." \
    "$(sed -n 's/^Maintainer: //p' packaging/debian/control)" "$(date -uR -d "@$time")"
}

pack_deb() {
  local source=$scratch/lamella
  mkdir "$source"
  cp -r packaging/debian "$source"
  write_changelog >"$source/debian/changelog"
  # The component is everything. Naming it spares install_manifest.txt, which may be root's.
  quietly env DESTDIR="$source/debian/tmp" \
    cmake --install "$build" --prefix /usr --component Unspecified
  # debhelper takes Rules-Requires-Root from dpkg-buildpackage, and not from debian/control.
  quietly env --chdir="$source" DEB_RULES_REQUIRES_ROOT=no debian/rules binary
}

pack_wheel() {
  # setuptools litters the tree that it builds.
  cp -r python "$scratch/python"
  quietly /usr/bin/python3 -m build --wheel --no-isolation --outdir "$scratch" "$scratch/python"
}

pack_deb
pack_wheel
mkdir -p "$out"
rm -f "$out"/lamella_*.deb "$out"/lamella-*.whl
mv "$scratch"/*.deb "$scratch"/*.whl "$out"
printf '%s\n' "$out"/lamella_*.deb "$out"/lamella-*.whl
