#!/usr/bin/env python3
"""Compares torch's Gloo, Manyworld's Python API and its torch backend, with torch tensors.

Latency is half a round trip between two processes on this machine. A sample is a fresh pair of
processes: a warm-up, and then the mean over a timed loop. A figure is the median of the samples,
for which the systems take turns in rotating order.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import manyworld

MIB = 1 << 20
BASELINE = "torch_gloo"
#: How many times lower than the baseline's a latency should be.
TARGETS: dict[tuple[str, int], float] = {
    ("manyworld_api", 4): 5,
    ("manyworld_backend", 4): 6,
    ("manyworld_api", 4 * MIB): 3,
    ("manyworld_backend", 4 * MIB): 3.5,
}

#: Starts a transfer with the other rank, and returns something to wait for.
Post = Callable[[torch.Tensor, int], Any]


@contextlib.contextmanager
def process_group(backend: str, rank: int, path: str) -> Iterator[tuple[Post, Post]]:
    dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=2)
    yield dist.isend, dist.irecv
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def own_api(rank: int, path: str) -> Iterator[tuple[Post, Post]]:
    with manyworld.WorldManager() as manager:
        world = manager.join(**manyworld.options_from_env(f"file://{path}", rank=rank, size=2))
        world.wait_ready().wait()
        yield world.send, world.recv_into
        world.barrier().wait()


SYSTEMS: dict[str, Callable[[int, str], contextlib.AbstractContextManager[tuple[Post, Post]]]] = {
    BASELINE: partial(process_group, "gloo"),
    "manyworld_api": own_api,
    "manyworld_backend": partial(process_group, "manyworld"),
}


def play(rank: int, send: Post, recv: Post, length: int, count: int) -> float:
    """The seconds of `count` round trips, after one that lines the ranks up.

    Each receive is posted before the message that brings about its send, so that no system waits
    for one. Every message carries its number, which is checked.
    """
    out, into = torch.arange(length, dtype=torch.int32), torch.zeros(length, dtype=torch.int32)
    stamp, seen = out.numpy().data, into.numpy().data
    other, start = 1 - rank, 0.0
    receive = recv(into, other) if rank == 1 else None
    for step in range(count + 1):
        if step == 1:
            start = time.perf_counter()
        stamp[0] = step
        if rank == 0:
            receive = recv(into, other)
            send(out, other).wait()
        receive.wait()  # type: ignore[union-attr]
        if seen[0] != step:
            raise RuntimeError(f"message {step} came as {seen[0]}")
        if rank == 1:
            if step < count:
                receive = recv(into, other)
            send(out, other).wait()
    elapsed = time.perf_counter() - start
    if not into.equal(out):
        raise RuntimeError("the last message came with wrong contents")
    return elapsed


def run_rank(system: str, rank: int, size: int, seconds: float, folder: str, report: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with SYSTEMS[system](rank, f"{folder}/store") as (send, recv):
        count, elapsed = torch.tensor([8]), 0.0
        for share in (0.2, 1.0, 0.0):  # Each loop decides the length of the next.
            steps = int(count)
            elapsed = play(rank, send, recv, size // 4, steps)
            count[0] = max(8, int(share * seconds * steps / elapsed))
            (send if rank == 0 else recv)(count, 1 - rank).wait()
    if rank == 0:
        report.put(elapsed / steps / 2 * 1e6)


def sample(system: str, size: int, seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    report = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        running = {}
        for rank in range(2):
            process = context.Process(
                target=run_rank, args=(system, rank, size, seconds, folder, report), daemon=True
            )
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(multiprocessing.connection.wait(list(running))[0])  # type: ignore[arg-type]
            process.join()
            if process.exitcode != 0:
                sys.exit(f"{system} failed at {size} bytes")
    return float(report.get())


def measure(size: int, rounds: int, seconds: float) -> Iterator[dict[str, Any]]:
    names = list(SYSTEMS)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(sample(name, size, seconds))
    for name in names:
        value = statistics.median(samples[name])
        yield {
            "case": "latency",
            "system": name,
            "bytes": size,
            "value": value,
            "unit": "us",
            "min": min(samples[name]),
            "max": max(samples[name]),
            "times_better": statistics.median(samples[BASELINE]) / value,
            "target": TARGETS.get((name, size)),
        }


def describe(row: dict[str, Any]) -> str:
    text = "{bytes:>9} B  {system:<18} {value:9.2f} us  ({min:.2f} to {max:.2f})".format(**row)
    if row["system"] != BASELINE:
        text += f"  {row['times_better']:.1f} times lower"
    if row["target"] is not None:
        verdict = "meets" if row["times_better"] >= row["target"] else "MISSES"
        text += f", which {verdict} the target of {row['target']}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, nargs="+", default=[4, 64 << 10, 4 * MIB])
    parser.add_argument("--rounds", type=int, default=15, help="samples per median")
    parser.add_argument("--seconds", type=float, default=0.25, help="of each timed loop")
    parser.add_argument("--json", action="store_true", help="one object per line")
    arguments = parser.parse_args()
    if any(size <= 0 or size % 4 for size in arguments.bytes):
        parser.error("--bytes must be positive multiples of 4")
    if arguments.rounds < 1 or not 0 < arguments.seconds < 3600:
        parser.error("--rounds must be at least 1, and --seconds between 0 and 3600")
    for size in arguments.bytes:
        for row in measure(size, arguments.rounds, arguments.seconds):
            print(json.dumps(row) if arguments.json else describe(row), flush=True)


if __name__ == "__main__":
    main()
