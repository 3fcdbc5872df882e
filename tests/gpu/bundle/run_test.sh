#!/usr/bin/env bash
# Tests how `run` judges, counts, stops and resumes, with made-up checks.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp "$(dirname "$0")/run" "$folder/"
cd "$folder"
echo one >version
cat >cases <<'END'
#!/bin/sh
for outcome; do
  echo '[ RUN      ] Suite.Case'
  [ "$outcome" = ok ] && echo '[       OK ] Suite.Case (1 ms)' && continue
  printf 'test.cpp:1: Skipped\nit needs a moon\n[  SKIPPED ] Suite.%s (0 ms)\n' "$outcome"
done
END
chmod +x cases

fail() {
  cat printed
  echo "$*"
  exit 1
}
# expect_status STATUS OPTION...
expect_status() {
  local status=0
  ./run "${@:2}" >printed 2>&1 || status=$?
  ((status == $1)) || fail "run ${*:2} exited with $status, and not $1"
}
expect_line() { grep -qE "$1" printed || fail "no line matches: $1"; }

cat >checks.sh <<'END'
check good 60 most_cases_pass ./cases ok ok First
check optional 60 some_case_ends ./cases Second
check mostly_skipped 60 most_cases_pass ./cases ok Third Fourth
check empty 60 some_case_ends ./cases
check crash 60 prints_figures test -e mended
check slow 60 meets_targets echo 'latency  manyworld  at most 1 us: MISSED'
check hang 1 prints_figures sleep 100
skip absent 'it needs a star'
END
expect_status 1 judged
expect_line 'good ... passed .*2 passed, 1 skipped'
expect_line 'optional ... skipped .*it needs a moon'
expect_line 'FAILED: mostly_skipped: only 1 ran, and 2 skipped'
expect_line 'FAILED: empty: it ran nothing'
expect_line 'FAILED: crash: exit status 1'
expect_line 'FAILED: slow: 0 targets met, 1 missed'
expect_line 'FAILED: hang: no end after 1 s'
expect_line '4 it needs a moon'
expect_line 'Checks: 1 passed, 5 failed, 2 skipped, 0 not run yet. Skips in all: 5'
expect_status 1 judged
expect_status 0 --only '^good$' chosen
expect_status 2 --only nothing chosen
expect_status 2 --double chosen

# The clock is set forward, so that nothing depends on the machine's speed.
cat >checks.sh <<'END'
check first 60 prints_figures sh -c 'echo ran | tee -a runs'
[[ -e again ]] || SECONDS=$((budget - 1))
check second 60 prints_figures sh -c '[ -e again ] && echo done || sleep 100'
check third 60 prints_figures sh -c '[ -e mended ] && echo done'
END
expect_status 75 resumed
expect_line '1 passed, 0 failed, 0 skipped, 2 not run yet'
touch again
expect_status 1 resumed
touch mended
expect_status 0 --retry resumed
expect_line '3 passed, 0 failed, 0 skipped, 0 not run yet'
[[ $(<runs) == ran ]] || fail "a check ran twice"
