"""Forked processes that run a test's functions on request, so that torch is imported only once."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import time
import traceback
from datetime import timedelta

import torch
import torch._dynamo  # DDP imports it, which would take each rank seconds.
import torch.distributed as dist

#: It only catches hangs.
PATIENCE = 60.0


def _serve(pipe, environment):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "MANYWORLD_TIMEOUT": "120", **environment})
    gc.freeze()  # A collection would walk, and so copy, all that torch has loaded.
    torch.set_num_threads(1)
    while request := pickle.loads(pipe.recv_bytes()):
        function, args, kwargs = request
        try:
            answer = function(*args, **kwargs), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = None, error
        pipe.send_bytes(pickle.dumps(answer))


class Rank:
    def __init__(self, **environment):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment))
        self.process.start()
        theirs.close()

    def start(self, function, *args, **kwargs):
        self._pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        return self

    def result(self):
        assert self._pipe.poll(PATIENCE), "the rank hangs"
        value, error = pickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return value

    def call(self, function, *args, **kwargs):
        return self.start(function, *args, **kwargs).result()

    def exit(self):
        """Lets the process end by itself, and returns its status."""
        self._pipe.send_bytes(pickle.dumps(None))
        self.process.join(PATIENCE)
        return self.process.exitcode

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.join()


@contextlib.contextmanager
def rank_factory():
    started = []

    def start(**environment):
        started.append(Rank(**environment))
        return started[-1]

    try:
        yield start
    finally:
        for rank in started:
            rank.kill()


def on_all(ranks, function, *args, **kwargs):
    for rank in ranks:
        rank.start(function, *args, **kwargs)
    return [rank.result() for rank in ranks]


@contextlib.contextmanager
def reserved_port():
    """Nothing else is given this port, but torch's store can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def init(method, rank, size, backend="manyworld", **options):
    options.setdefault("timeout", timedelta(seconds=PATIENCE))
    dist.init_process_group(backend, method, rank=rank, world_size=size, **options)


def init_all(ranks, method, backend="manyworld", **options):
    for index, rank in enumerate(ranks):
        rank.start(init, method, index, len(ranks), backend, **options)
    for rank in ranks:
        rank.result()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value
