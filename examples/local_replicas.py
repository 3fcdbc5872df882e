"""Starts the examples' replicas on this machine, and for --chaos kills, freezes and adds some."""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

import manyworld as mw
from manyworld.serving import Pool

#: The exit status of a replica that was stuck, and is to be started again.
EVICTED = 75
FAULTS = ("killed", "frozen", "added")
#: Long enough for the pool to give a replica up.
FREEZE_SECONDS = 3


class ProblemError(Exception):
    """Something that the user can put right."""


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class LocalReplicas:
    """Keeps `count` processes in `serve(stage, name)` for each stage, as a cluster would.

    Being forked, they share the weights and start at once. They end with the thread that made them.
    """

    def __init__(
        self, pool: Pool, serve: Callable[[int, str], None], stages: int, count: int, seed: int = 0
    ) -> None:
        self.pool, self.serve, self.count = pool, serve, count
        self.stages: list[list[BaseProcess]] = [[] for _ in range(stages)]
        self.numbers = itertools.count(1)
        self.thaw_at: dict[BaseProcess, float] = {}
        self.faults: dict[str, list[str]] = {fault: [] for fault in FAULTS}
        self.random = random.Random(seed)

    def __enter__(self) -> Self:
        self.replace_and_thaw()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.pool.close(0)  # First, so that it does not report their end as losses.
        finally:
            for process in itertools.chain(*self.stages):
                process.kill()
                process.join()

    def start(self, stage: int) -> BaseProcess:
        name = f"stage{stage}-replica{next(self.numbers)}"

        def run() -> None:
            _part_from_leader()
            try:
                self.serve(stage, name)
            except (ProblemError, mw.Error) as error:
                sys.exit(f"{name}: {error}")

        process = multiprocessing.get_context("fork").Process(target=run, name=name)
        process.start()
        self.stages[stage].append(process)
        return process

    def replace_and_thaw(self) -> None:
        """Replaces the dead, and wakes the frozen once the pool has given them up."""
        for stage, processes in enumerate(self.stages):
            for process in [p for p in processes if p.exitcode is not None]:
                processes.remove(process)
                if process.exitcode == 1:
                    raise ProblemError(f"{process.name} has failed")
            while len(processes) < self.count:
                self.start(stage)
        for process in [p for p, due in self.thaw_at.items() if due < time.monotonic()]:
            del self.thaw_at[process]
            if process.pid and process.exitcode is None:
                os.kill(process.pid, signal.SIGCONT)

    def inject_fault(self) -> str | None:
        """Does the next kind of fault and describes it, unless no replica has anything to lose."""
        fault = FAULTS[sum(map(len, self.faults.values())) % len(FAULTS)]
        if fault == "added":
            victim = self.start(self.stages.index(min(self.stages, key=len)))
        else:
            ours = {p.pid: p for p in itertools.chain(*self.stages) if p not in self.thaw_at}
            replicas = self.pool.status().replicas
            busy = [r.pid for r in replicas if (r.load or r.conversations) and r.pid in ours]
            if not busy:
                return None
            pid = self.random.choice(busy)
            victim = ours[pid]
            os.kill(pid, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            self.thaw_at[victim] = time.monotonic() + FREEZE_SECONDS  # Nor is it picked again.
        self.faults[fault].append(victim.name)
        return f"{fault} {victim.name}"

    def report(self) -> str:
        status = self.pool.status()
        counts = ", ".join(f"{len(names)} {fault}" for fault, names in self.faults.items())
        lines = [f"replicas: {counts}; {status.retries} retries, {status.replays} replays"]
        lines += [f"  {fault}: {', '.join(names)}" for fault, names in self.faults.items() if names]
        return "\n".join(lines)


def _part_from_leader() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: it goes with the leader.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A web server's connection stays open for as long as any process has a copy of its socket.
    with open(os.devnull) as nothing:
        for descriptor in Path("/proc/self/fd").iterdir():
            if int(descriptor.name) > 2 and descriptor.is_socket():
                os.dup2(nothing.fileno(), int(descriptor.name))
