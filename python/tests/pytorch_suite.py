"""Runs the installed torch's own distributed tests with gloo and with manyworld, and compares."""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import pytorch_suite_cases as cases

#: The cases that may pass with gloo alone, and why.
EXCEPTIONS = {
    "test_monitored_barrier_failure_order": 'wants gloo\'s words "Rank 2", and ours are "rank 2"',
    "test_monitored_barrier_gloo": 'wants gloo\'s words "Rank 1 failed to pass monitoredBarrier"',
    "test_monitored_barrier_gloo_rank_0_timeout": 'wants gloo\'s words "Rank 0 timed out in"',
    "test_monitored_barrier_gloo_subgroup": 'wants gloo\'s words "Rank 1 failed to pass"',
    "test_monitored_barrier_wait_all_ranks": 'wants gloo\'s words "Ranks 1, 2 failed to pass"',
}


def run_all(names, backend, jobs):
    """Yields each name with its outcome."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        yield from zip(names, pool.map(partial(cases.run, backend=backend), names), strict=True)


def passing_with_gloo(names, jobs, kept_in):
    kept = json.loads(kept_in.read_text()) if kept_in and kept_in.exists() else {}
    verdicts = kept.setdefault(torch.__version__, {})
    for name, outcome in run_all([name for name in names if name not in verdicts], "gloo", jobs):
        print(f"gloo: {name} {outcome.verdict}", flush=True)
        verdicts[name] = outcome.verdict
        if kept_in:
            kept_in.write_text(json.dumps(kept, indent=1))
    return [name for name in names if verdicts[name] == "passed"]


def judge(name, outcome):
    if name in EXCEPTIONS:
        return "passed, so it needs no exception" if outcome.verdict == "passed" else "excepted"
    return "passed" if outcome.verdict == "passed" else "failed"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--jobs", type=int, default=2, help="how many cases run at a time")
    parser.add_argument("--baseline", type=Path, help="keeps gloo's verdicts for the next run")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if unknown := sorted(set(options.names) - set(cases.names())):
        parser.error(f"torch {torch.__version__} has no case {', '.join(unknown)}")

    names = options.names or cases.names()
    due = passing_with_gloo(names, options.jobs, options.baseline)
    counts = Counter()
    for name, outcome in run_all(due, "manyworld", options.jobs):
        verdict = judge(name, outcome)
        counts[verdict] += 1
        detail = {"excepted": f": {EXCEPTIONS.get(name)}", "failed": f": {outcome.output}"}
        print(f"manyworld: {name} {verdict}{detail.get(verdict, '')}", flush=True)
    print(
        f"torch {torch.__version__}: gloo passes {len(due)} of {len(names)} cases. With manyworld:",
        "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "none run",
        flush=True,
    )
    sys.exit(0 if counts and set(counts) <= {"passed", "excepted"} else 1)


if __name__ == "__main__":
    main()
