#!/usr/bin/env python3
"""Times a pull of scattered blocks against one contiguous tensor, and against NIXL if installed.

A consumer pulls blocks from random places in a producer's pool to other random places in its own.
With Manyworld it sends the block numbers, and both sides call `mw.blocks` inside the timing. With
NIXL it makes and posts a READ, from descriptor lists that were prepared outside the timing.

In each round every system gets a fresh pair of processes, in rotating order. A sample is the median
of several pulls, whose result is checked. A ratio is taken within each round, and given as the
median and the range of the rounds. It all runs in a network namespace that has only loopback.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import statistics
import struct
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

import manyworld as mw

KIB = 1024
Pool = NDArray[np.int64]
Index = NDArray[np.int32]
#: Pulls the producer's blocks `taken` into the consumer's blocks `given`.
Pull = Callable[[Index, Index], None]
#: Connects to the other process. The consumer gets its ways to pull; the producer serves them.
System = Callable[[Pool, Connection, bool], contextlib.AbstractContextManager[dict[str, Pull]]]


@dataclass(frozen=True)
class Case:
    count: int
    block_bytes: int
    #: The most that blocks may take, as a multiple of one contiguous tensor's time.
    target: float

    def __str__(self) -> str:
        return f"{self.count:,} blocks of {self.block_bytes // KIB} KiB"


CASES = [Case(2048, 32 * KIB, 1.3), Case(3840, 6 * KIB, 1.6)]
#: UCX's settings. TCP's default segments of 8 KiB are the main cost, so several sizes are tried.
NIXL_SETTINGS: dict[str, dict[str, str]] = {
    "nixl one host": {},
    **{
        f"nixl tcp {size}": {
            "UCX_TLS": "tcp",
            "UCX_TCP_TX_SEG_SIZE": size,
            "UCX_TCP_RX_SEG_SIZE": size,
        }
        for size in ("64k", "1m")
    },
}
#: How many times faster than the best of NIXL's settings each route should be.
NIXL_TARGETS = {"shm": ("nixl one host", 2.0), "tcp": ("nixl tcp", 1.0)}


@contextlib.contextmanager
def manyworld_on(
    route: str, pool: Pool, pipe: Connection, consumer: bool
) -> Iterator[dict[str, Pull]]:
    blocks_tag, contiguous_tag, end_tag = range(3)
    with mw.WorldManager() as manager:
        address = pipe.recv() if consumer else "127.0.0.1:0"
        backend: mw.Backend = "tcp" if route == "tcp" else "auto"
        world = manager.join("blocks", int(consumer), 2, address, backend=backend, timeout=30)
        if not consumer:
            pipe.send(world.address)
        world.wait_ready(timeout=30).wait()
        if (link := world.status().peers[0].link) != route:
            raise RuntimeError(f"the link is {link}, not {route}")

        def pull_blocks(taken: Index, given: Index) -> None:
            receive = world.recv_into(mw.blocks(pool, given), 0)
            world.send(taken, 0, tag=blocks_tag).wait()
            receive.wait()

        def pull_contiguous(taken: Index, _given: Index) -> None:
            receive = world.recv_into(pool[: len(taken)], 0)
            world.send(np.array([len(taken)]), 0, tag=contiguous_tag).wait()
            receive.wait()

        while not consumer and (request := world.recv(1, tag=None).wait()).tag != end_tag:
            asked = request.tensor.numpy()
            payload = mw.blocks(pool, asked) if request.tag == blocks_tag else pool[: asked[0]]
            world.send(payload, 1).wait()
        yield {f"{route} contiguous": pull_contiguous, route: pull_blocks}
        if consumer:
            world.send([], 0, tag=end_tag).wait()


@contextlib.contextmanager
def nixl_with(name: str, pool: Pool, pipe: Connection, consumer: bool) -> Iterator[dict[str, Pull]]:
    for variable in [key for key in os.environ if key.startswith(("NIXL_", "UCX_"))]:
        del os.environ[variable]
    os.environ.update(NIXL_SETTINGS[name], NIXL_TELEMETRY_ENABLE="0", NIXL_LOG_LEVEL="ERROR")
    nixl = importlib.import_module("nixl")
    # The producer needs NIXL's thread to answer. The consumer polls, so it needs none.
    config = nixl.nixl_agent_config(enable_prog_thread=not consumer, capture_telemetry=False)
    agent = nixl.nixl_agent("consumer" if consumer else "producer", config)
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    places = [(block.ctypes.data, block.nbytes, 0) for block in pool]
    if not consumer:
        pipe.send((agent.get_agent_metadata(), places))
        pipe.recv()
        yield {}
        return
    metadata, remote_places = pipe.recv()
    remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), remote_places, "DRAM")
    local = agent.prep_xfer_dlist("", places, "DRAM")

    def pull(taken: Index, given: Index) -> None:
        handle = agent.make_prepped_xfer("READ", local, given, remote, taken)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended with {state}")
        handle.release()

    yield {name: pull}
    pipe.send("done")


def time_pulls(pulls: dict[str, Pull], pool: Pool, parts: int, repeats: int) -> dict[str, float]:
    """The milliseconds that each way takes to pull half of the pool, in `parts` pulls."""
    random = np.random.default_rng(0)
    count = len(pool) // 2
    taken, given = (random.permutation(len(pool))[:count].astype(np.int32) for _ in range(2))
    requests = list(zip(np.split(taken, parts), np.split(given, parts), strict=True))
    medians = {}
    for name, pull in pulls.items():
        pool.fill(-1)
        times = []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            for request in requests:
                pull(*request)
            times.append(time.perf_counter() - start)
        medians[name] = statistics.median(times[1:]) * 1e3
        here, there = (np.arange(count),) * 2 if "contiguous" in name else (given, taken)
        for ends in (pool.min(axis=1), pool.max(axis=1)):
            if not np.array_equal(ends[here], there):
                raise RuntimeError(f"{name} delivered wrong contents")
    return medians


def sample(
    system: System, blocks: int, block_bytes: int, measure: Callable[[dict[str, Pull], Pool], Any]
) -> Any:
    """Runs `measure` in the consumer of a fresh pair of processes with pools of `blocks`."""
    context = multiprocessing.get_context("fork")
    report = context.SimpleQueue()

    def run(pipe: Connection, consumer: bool) -> None:
        pool = np.repeat(np.arange(blocks), block_bytes // 8).reshape(blocks, -1)
        with system(pool, pipe, consumer) as pulls:
            if consumer:
                report.put(measure(pulls, pool))

    running = {}
    for pipe, consumer in zip(context.Pipe(), (False, True), strict=True):
        process = context.Process(target=run, args=(pipe, consumer), daemon=True)
        process.start()
        running[process.sentinel] = process
    while running:
        ended = multiprocessing.connection.wait(list(running), timeout=120)
        if not ended:
            sys.exit(f"{system} did not finish")
        process = running.pop(ended[0])  # type: ignore[arg-type]
        process.join()
        if process.exitcode != 0:
            sys.exit(f"{system} failed")
    return report.get()


def in_rounds(samplers: list[Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    for turn in range(rounds):
        first = turn % len(samplers)
        for sampler in samplers[first:] + samplers[:first]:
            for name, milliseconds in sampler().items():
                times.setdefault(name, []).append(milliseconds)
    return times


def ratio_row(
    case: str, times: dict[str, list[float]], name: str, other: str, most: float
) -> dict[str, Any]:
    ratios = [one / two for one, two in zip(times[name], times[other], strict=True)]
    return {
        "case": case,
        "system": name,
        "ms": statistics.median(times[name]),
        "against": other,
        "against_ms": statistics.median(times[other]),
        "ratio": statistics.median(ratios),
        "min": min(ratios),
        "max": max(ratios),
        "target": most,
    }


def compare(case: Case, systems: list[System], rounds: int, repeats: int) -> Iterator[Any]:
    measure = partial(time_pulls, parts=1, repeats=repeats)
    samplers = [partial(sample, one, 2 * case.count, case.block_bytes, measure) for one in systems]
    times = in_rounds([*samplers], rounds)
    for route, (prefix, times_faster) in NIXL_TARGETS.items():
        yield ratio_row(str(case), times, route, f"{route} contiguous", case.target)
        if peers := [name for name in times if name.startswith(prefix)]:
            best = min(peers, key=lambda name: statistics.median(times[name]))
            yield ratio_row(str(case), times, route, best, 1 / times_faster)


def compare_tenfold(case: Case, rounds: int, repeats: int) -> Iterator[Any]:
    """Ten times the blocks in one pull, against the very same blocks in ten pulls."""

    def measure(route: str, pulls: dict[str, Pull], pool: Pool) -> dict[str, float]:
        return {
            f"{route} {label}": time_pulls({route: pulls[route]}, pool, parts, repeats)[route]
            for label, parts in (("in ten pulls", 10), ("in one pull", 1))
        }

    tenfold = Case(10 * case.count, case.block_bytes, 1.0)
    for route in NIXL_TARGETS:
        system, in_consumer = partial(manyworld_on, route), partial(measure, route)
        sampler = partial(sample, system, 2 * tenfold.count, tenfold.block_bytes, in_consumer)
        times = in_rounds([sampler], rounds)
        names = f"{route} in one pull", f"{route} in ten pulls"
        yield ratio_row(str(tenfold), times, *names, tenfold.target)


def describe(row: dict[str, Any]) -> str:
    verdict = "meets" if row["ratio"] <= row["target"] else "MISSES"
    return (
        "{case:<24} {system:<16} {ms:7.2f} ms  {against:<17} {against_ms:7.2f} ms  "
        "{ratio:.2f} times ({min:.2f} to {max:.2f}), which {verdict} the target of {target}"
    ).format(verdict=verdict, **row)


def isolate() -> None:
    """Starts this program again in a new network namespace, since UCX listens on every address."""
    if "MANYWORLD_BENCHMARK_ISOLATED" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"MANYWORLD_BENCHMARK_ISOLATED": "1"})
    set_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each system")
    parser.add_argument("--pulls", type=int, default=7, help="per sample")
    parser.add_argument("--json", action="store_true", help="one object per line")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.pulls < 1:
        parser.error("--rounds and --pulls must be at least 1")
    isolate()
    systems: list[System] = [partial(manyworld_on, route) for route in NIXL_TARGETS]
    if importlib.util.find_spec("nixl") is not None:
        systems += [partial(nixl_with, name) for name in NIXL_SETTINGS]
    else:
        print("NIXL is left out, since it is not installed", file=sys.stderr)
    comparisons = [compare(case, systems, arguments.rounds, arguments.pulls) for case in CASES]
    comparisons.append(compare_tenfold(CASES[-1], arguments.rounds, min(arguments.pulls, 3)))
    for comparison in comparisons:
        for row in comparison:
            print(json.dumps(row) if arguments.json else describe(row), flush=True)


if __name__ == "__main__":
    main()
