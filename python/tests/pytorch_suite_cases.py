"""The distributed tests that ship inside torch, made to run on the CPU with any backend.

Loading them changes torch for good, so it needs a process of its own.
"""

import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import time
import types
import unittest
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # DDP imports it, which would take each rank seconds.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

#: It only catches hangs.
PATIENCE = 600
RANKS = 3
FACTORIES = ("arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")


class Outcome(NamedTuple):
    verdict: str  # "passed", "failed" or "skipped"
    output: str = ""


class _AlsoGloo(str):
    """A backend's name, for which a case that asks `BACKEND == "gloo"` takes gloo's branch."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def _unchanged(case):
    return case


def _with_four_ranks(case):
    case.ranks = 4
    return case


def _lift_skips():
    """Those by backend, GPUs and size. A case that torch has turned off as flaky stays off."""
    from torch.testing._internal import common_distributed, common_utils

    common_utils.skip_but_pass_in_sandcastle_if = lambda condition, reason: _unchanged
    common_utils.skip_but_pass_in_sandcastle = lambda reason: (
        _with_four_ranks if "world size" in reason else _unchanged
    )
    common_distributed.skip_if_lt_x_gpu = lambda count, **_: (
        _with_four_ranks if count > RANKS else _unchanged
    )
    common_distributed.skip_if_odd_worldsize = _with_four_ranks
    common_distributed.skip_if_no_gpu = _unchanged
    common_distributed.skip_if_small_worldsize = _unchanged
    common_distributed.init_multigpu_helper = lambda size, backend: {r: [r] for r in range(size)}


def _cpu_for_gpu(device):
    is_gpu = type(device) is int or (
        isinstance(device, str | torch.device) and "cuda" in str(device)
    )
    return "cpu" if is_gpu else device


def _on_cpu(function, device_position=None):
    @functools.wraps(function)
    def mapped(*args, **kwargs):
        args = [_cpu_for_gpu(a) if n == device_position else a for n, a in enumerate(args)]
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_gpu(kwargs["device"])
        return function(*args, **kwargs)

    return mapped


def _overlay(module, **replacements):
    overlay = types.ModuleType(module.__name__)
    vars(overlay).update(replacements, __getattr__=functools.partial(getattr, module))
    return overlay


def _map_gpus_to_cpu(suite):
    torch.Tensor.cuda = lambda self, *args, **kwargs: self.clone()
    torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.Tensor.to = _on_cpu(torch.Tensor.to, device_position=1)
    torch.nn.Module.to = _on_cpu(torch.nn.Module.to, device_position=1)
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_on_cpu(self, module, device_ids=None, output_device=None, *args, **kwargs):
        construct(self, module, None, None, *args, **kwargs)

    DistributedDataParallel.__init__ = construct_on_cpu
    # Only the cases see these, and not the backends.
    idle = dict.fromkeys(("set_device", "synchronize", "manual_seed"), lambda *args, **kwargs: None)
    suite.torch = _overlay(
        torch,
        cuda=_overlay(torch.cuda, current_device=lambda: 0, **idle),
        **{name: _on_cpu(getattr(torch, name)) for name in FACTORIES},
    )


@functools.cache
def _load():
    """The module, and the class that has its cases."""
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE=str(RANKS),
        INIT_METHOD="file://",
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
        MANYWORLD_TIMEOUT=str(PATIENCE),
        TORCH_DISABLE_ADDR2LINE="1",
    )
    torch.set_num_threads(1)
    _lift_skips()
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    _map_gpus_to_cpu(suite)
    # Without this, the cases would pass without looking at the profiler's events.
    suite.PROFILING_SUPPORTED_BACKENDS.append("manyworld")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("manyworld")

    class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def _barrier(self, wait_for=None, timeout=None):
            assert not dist.is_initialized() or str(dist.get_backend()) == os.environ["BACKEND"]
            super()._barrier(wait_for, timeout=PATIENCE)

    return suite, Cases


def names():
    return unittest.defaultTestLoader.getTestCaseNames(_load()[1])


def _run_rank(name, rank, folder):
    gc.freeze()  # Or the first collection would copy the whole heap.
    output = os.open(folder / f"rank {rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _unread, tracebacks = multiprocessing.Pipe()  # They go to the output too.
    _load()[1]._run(rank, name, str(folder / "store"), tracebacks)


def _first_bad_status(ranks):
    """0 once all have ended well, and None if they hang."""
    deadline = time.monotonic() + PATIENCE
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
        if not ended:
            return None
        for rank in map(running.pop, ended):
            rank.join()
            if rank.exitcode:
                return rank.exitcode
    return 0


def run(name, backend):
    """Runs one case, in ranks that are forked from this process."""
    suite, cases = _load()
    size = getattr(getattr(cases, name), "ranks", RANKS)
    suite.BACKEND = _AlsoGloo(backend)
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(size))
    suite.initialize_temp_directories()
    suite.INIT_METHOD = os.environ["INIT_METHOD"]
    folder = Path(os.environ["TEMP_DIR"])
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(name, rank, folder)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    try:
        status = _first_bad_status(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
        outputs = [f"{p.name}:\n{p.read_text(errors='replace')}" for p in folder.glob("rank *")]
        suite.cleanup_temp_dir()
    if status == 0:
        return Outcome("passed")
    if status in [skip.exit_code for skip in suite.TEST_SKIPS.values()]:
        return Outcome("skipped")
    ending = "the ranks hang" if status is None else f"a rank ended with status {status}"
    return Outcome("failed", "\n".join([ending, *sorted(outputs)]))
