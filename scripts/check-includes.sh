#!/usr/bin/env bash
# check-includes.sh src/FOLDER/FILE... checks that each file includes only its own folder and those
# before it in the top CMakeLists.txt.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

(($# > 0)) || fail "no file is given; give files under src/"
order=$(sed -n 's/^foreach(folder \(.*\))$/\1/p' CMakeLists.txt)

awk -v order="$order" '
  BEGIN { for (i = split(order, folders, " "); i > 0; i--) rank[folders[i]] = i }
  /^[ \t]*#[ \t]*include[ \t]*["<]/ {
    split(FILENAME, own, "/")
    split($0, parts, /["<>]/)
    split(parts[2], used, "/")
    if ($0 ~ /include[ \t]*</ && !(used[1] in rank)) next  # A system header.
    if (own[2] in rank && used[1] in rank && rank[used[1]] <= rank[own[2]] && parts[2] !~ /\.\./) next
    printf "%s:%d: %s may not include %s; the order is: %s\n", FILENAME, FNR, own[2], parts[2], order
    broken = 1
  }
  END { exit broken }
' "$@"
