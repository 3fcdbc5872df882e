"""Kills and freezes either side at seeded moments of its pulls: no late write, and no leaked hold.

Each side fills blocks with a marker the moment that their pull or hold ends. So a late write spoils
a marker, and a hold that is released while a send reads it puts one into a pull that succeeds.
MANYWORLD_TEST_FULL=1 makes it 1,000 pulls.
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

import holds_peer
from support import eventually

FULL = os.environ.get("MANYWORLD_TEST_FULL") == "1"
AT_ONCE = 4
WATCHDOG = 0.2
#: The victim, its signal, and the pulls' timeout. After the last kind the producer wakes with its
#: session alive, and answers pulls that have ended.
FAULTS = [
    *itertools.product(("producer", "consumer"), (signal.SIGKILL, signal.SIGSTOP), [None]),
    ("producer", signal.SIGSTOP, WATCHDOG / 10),
]
#: For each of the two backends. Every round has one fault.
ROUNDS = 1000 // AT_ONCE // 2 if FULL else len(FAULTS)
#: Leases end before and after the watchdog fires.
LEASES = (0.02, 0.1, 0.3, 0.3)


class Process:
    def __init__(self, *arguments):
        command = [sys.executable, holds_peer.__file__, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)

    def tell(self, *words):
        print(json.dumps(words), file=self.process.stdin, flush=True)

    def call(self, *words):
        self.tell(*words)
        return json.loads(self.process.stdout.readline())

    def kill(self):
        with self.process:
            self.process.kill()

    def wait_for_ends(self):
        eventually(lambda: self.call("state")["pending"] == 0)

    def wait_quiet(self):
        def is_quiet():
            state = self.call("state")
            return state["held"] == state["busy"] == 0 and state["worlds"] <= 1

        eventually(is_quiet)


class Pair:
    def __init__(self, backend, seed):
        self.backend, self.random = backend, random.Random(seed)
        self.address, self.sides = "127.0.0.1:0", {}
        self.values = itertools.count()
        self.results = Counter()

    def start(self, name):
        address = [self.address] if name == "producer" else []
        self.sides[name] = Process(self.backend, WATCHDOG, *address)
        if address:
            self.address = self.sides[name].call("address")

    def indexes(self, sizes):
        blocks = iter(self.random.sample(range(holds_peer.BLOCKS), sum(sizes)))
        return [list(itertools.islice(blocks, size)) for size in sizes]

    def begin_pulls(self, leases, timeout=None, after_holding=lambda: None):
        """The values that each pull should bring, by its first block."""
        sizes = [self.random.randint(1, holds_peer.BLOCKS // AT_ONCE) for _ in leases]
        values = [list(itertools.islice(self.values, size)) for size in sizes]
        self.sides["consumer"].call("state")  # It has started, before any lease runs.
        keys = [
            self.sides["producer"].call("hold", *arguments)
            for arguments in zip(self.indexes(sizes), values, leases, strict=True)
        ]
        after_holding()
        targets = self.indexes(sizes)
        # It does not answer this, or most pulls would be over before the fault.
        self.sides["consumer"].tell("pull", self.address, keys, targets, timeout)
        return {target[0]: each for target, each in zip(targets, values, strict=True)}

    def check(self, expected, killed=None):
        """Returns the results of the pulls."""
        for side in self.sides.values():
            side.wait_for_ends()
        for side in self.sides.values():
            side.wait_quiet()
        ends = {name: side.call("take_ends") for name, side in self.sides.items()}
        for name, side in self.sides.items():
            assert side.call("is_all_markers"), f"the {name}'s blocks were written late"
            assert len(ends[name]) == (0 if name == killed else len(expected))
        for end in ends["producer"]:
            assert end["result"] in ("pulled", "declined", "expired")
        for end in ends["consumer"]:
            assert end["result"] in (None, "peer_lost", "timeout", "not_held")
            if end["result"] is None:
                assert end["lows"] == end["highs"] == expected[end["index"][0]]
        return [end["result"] for end in ends["consumer"]]

    def heal(self):
        """Pulls until all succeed, and returns how long that took the last time."""
        for _ in range(100):
            expected = self.begin_pulls([WATCHDOG * 5] * AT_ONCE)
            began = time.monotonic()
            self.sides["consumer"].wait_for_ends()
            seconds = time.monotonic() - began
            if self.check(expected) == [None] * AT_ONCE:
                return seconds
        pytest.fail("pulls never worked again")

    def run_round(self, victim, fault, timeout):
        def strike():
            self.sides[victim].process.send_signal(fault)

        delay = self.heal() * self.random.random() ** 2  # The later part is mostly checking.
        if timeout:
            expected = self.begin_pulls([5 * WATCHDOG] * AT_ONCE, timeout, strike)
        else:
            expected = self.begin_pulls([self.random.choice(LEASES) for _ in range(AT_ONCE)])
            time.sleep(delay)
            strike()
        (survivor,) = (side for name, side in self.sides.items() if name != victim)
        survivor.wait_for_ends()
        if fault == signal.SIGSTOP:
            self.sides[victim].process.send_signal(signal.SIGCONT)
        else:
            self.sides[victim].kill()
            self.start(victim)
        results = self.check(expected, victim if fault == signal.SIGKILL else None)
        self.results.update((victim, fault.name, result or "pulled") for result in results)


@pytest.mark.parametrize("backend", ["auto", "tcp"])
def test_no_late_write_and_no_leaked_hold(backend):
    pair = Pair(backend, seed=f"holds {backend}")
    try:
        pair.start("producer")
        pair.start("consumer")
        for fault in itertools.islice(itertools.cycle(FAULTS), ROUNDS):
            pair.run_round(*fault)
        pair.heal()
    finally:
        for side in pair.sides.values():
            side.kill()
    print(sorted(pair.results.items()))
    if FULL:  # The faults did hit transfers.
        for fault in (("producer", "SIGKILL"), ("producer", "SIGSTOP"), ("consumer", "SIGSTOP")):
            assert pair.results[*fault, "peer_lost"] > 0
