"""A leader keeps receiving from two senders while one of them is killed and replaced."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import get_args

import numpy as np

import manyworld as mw

PERIOD = 0.02
MESSAGES_PER_ACT = 10


def send_until_the_leader_leaves(name: str, address: str, backend: mw.Backend) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with mw.WorldManager() as manager:
        world = manager.join(name, rank=1, size=2, address=address, backend=backend)
        try:
            for number in itertools.count():
                world.send(np.full(4, number), dst=0, timeout=30).wait()
                time.sleep(PERIOD)
        except mw.PeerError:
            pass


class Leader:
    def __init__(self, manager: mw.WorldManager, backend: mw.Backend) -> None:
        self.manager, self.backend = manager, backend
        self.address = manager.accept("*", size=2, address="127.0.0.1:0", backend=backend).address
        self.received: Counter[int | None] = Counter()
        self.lost: set[int | None] = set()
        self.began = time.monotonic()

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:6.3f} s  {text}", flush=True)

    def start(self, name: str) -> BaseProcess:
        sender = multiprocessing.get_context("spawn").Process(
            target=send_until_the_leader_leaves, args=(name, self.address, self.backend)
        )
        sender.start()
        self.say(f"started a sender in world {name!r}, pid {sender.pid}")
        return sender

    def receive_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            if time.monotonic() > deadline:
                sys.exit("demo: a sender stayed away for a minute")
            try:
                message = self.manager.recv_any(timeout=60).wait()
            except mw.PeerLostError as error:
                self.lost.add(error.peer.pid if error.peer else None)
                self.say(str(error))
                continue
            values, sender = message.tensor.numpy(), message.sender
            if (values != self.received[sender.pid]).any():
                sys.exit(f"demo: expected {self.received[sender.pid]} but got {values}")
            if self.received[sender.pid] % 5 == 0:
                self.say(f"{sender.world_name:>5}: received {values} from pid {sender.pid}")
            self.received[sender.pid] += 1

    def hear_from(self, *senders: BaseProcess) -> None:
        self.receive_until(lambda: all(self.received[s.pid] >= MESSAGES_PER_ACT for s in senders))

    def run(self) -> None:
        left, right = self.start("left"), self.start("right")
        self.hear_from(left, right)

        self.say(f"killing pid {left.pid}")
        before = self.received[right.pid]
        left.kill()
        self.receive_until(lambda: left.pid in self.lost)
        self.hear_from(self.start("left"))
        self.say(
            f"healed: 'right' delivered {self.received[right.pid] - before} messages since the "
            f"kill, and all {self.received.total()} came in order"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m manyworld.demo", description=__doc__)
    parser.add_argument("--backend", choices=get_args(mw.Backend), default="auto")
    backend = parser.parse_args().backend
    try:
        with mw.WorldManager() as manager:
            Leader(manager, backend).run()
    except mw.Error as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit.
        sys.exit(128 + signal.SIGPIPE)
    finally:
        for sender in multiprocessing.active_children():
            sender.kill()


if __name__ == "__main__":
    main()
