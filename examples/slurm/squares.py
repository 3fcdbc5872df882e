"""A pool that squares numbers: `squares.py lead HOST:PORT`, and `squares.py serve HOST:PORT`."""

import argparse
import os
import signal
import socket
import threading

import numpy as np

from manyworld.serving import Pool, Replica


def serve(address: str) -> None:
    replica = Replica(address, name=f"{socket.gethostname()}-{os.getpid()}")
    signal.signal(signal.SIGTERM, lambda *_: replica.drain())
    replica.run(lambda request: request.tensor.numpy() ** 2)


def lead(address: str) -> None:
    """Checks every answer until SIGTERM, and says who serves whenever that changes."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    answers = 0
    serving: list[str] = []
    with Pool(address) as pool:
        while not stop.is_set():
            numbers = range(answers, answers + 16)
            works = [pool.submit(np.array([number]), timeout=300) for number in numbers]
            for number, work in zip(numbers, works, strict=True):
                if work.wait().tensor.numpy().tolist() != [number**2]:
                    raise SystemExit(f"the square of {number} is wrong")
            answers += len(works)
            if (names := sorted(replica.name for replica in pool.status().replicas)) != serving:
                serving = names
                print(f"after {answers} answers, served by:", *serving, flush=True)
    print(f"all {answers} answers were right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["lead", "serve"])
    parser.add_argument("address")
    options = parser.parse_args()
    (lead if options.role == "lead" else serve)(options.address)
