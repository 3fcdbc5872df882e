#!/bin/sh
# replay.sh SIMULATOR: checks that seeds give the same traces in one run as each on its own.
set -eu

traces() { "$@" --trace | grep -E '^ *[0-9.]+ ms '; }

together=$(traces "$1" --count 40)
apart=$(for seed in $(seq 40); do traces "$1" --seed "$seed"; done)
test "$together" = "$apart"
test "$(traces "$1" --seed 1)" != "$(traces "$1" --seed 2)"
