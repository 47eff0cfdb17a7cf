# What the scripts that build packages share. Sourced from the top of the tree; the script sets `work` to a folder.
# shellcheck shell=bash disable=SC2154

# shellcheck source=tests/tools/setup.bash
source tests/tools/setup.bash

die() {
    echo "${0##*/}: $1" >&2
    exit 2
}

quietly() {
    "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2 && exit 2; }
}
