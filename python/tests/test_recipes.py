"""The training recipes in examples/ reach an undisturbed run's weights through kills and freezes.

MANYWORLD_TEST_FULL=1 strikes each rank of each recipe at each moment, and not a sample.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.nn.modules.module import register_module_forward_hook  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

import manyworld  # noqa: E402
import train_ddp  # noqa: E402
import train_pipeline  # noqa: E402
import train_tensor_parallel  # noqa: E402
from torch_ranks import PATIENCE, rank_factory, reserved_port, until  # noqa: E402
from train_recovery import carry_on  # noqa: E402

FULL = os.environ.get("MANYWORLD_TEST_FULL") == "1"
RECIPES = {"ddp": train_ddp, "pipeline": train_pipeline, "tensor_parallel": train_tensor_parallel}
RANKS = range(3)
STEPS, FATAL_STEP = 5, 3
KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP


def every(*choices, sample):
    return list(itertools.product(*choices)) if FULL else sample


def arm(moment, strike, restarted):
    """Makes this process call `strike` at that moment of the training."""
    steps_taken = 0

    def after_update(*_):
        nonlocal steps_taken
        steps_taken += 1
        if moment == "after the update" and steps_taken == FATAL_STEP:
            strike()

    def in_forward(module, *_):
        if isinstance(module, torch.nn.Tanh) and steps_taken == FATAL_STEP:
            strike()

    def load_state_dict(*args, load=torch.optim.Adam.load_state_dict):
        if restarted or steps_taken:
            strike()
        load(*args)

    def broadcast(tensor, *args, send=dist.broadcast, **kwargs):
        if tensor.dtype == torch.uint8 and (restarted or steps_taken):
            send(tensor, *args, **kwargs, async_op=True)
            strike()
        return send(tensor, *args, **kwargs)

    register_optimizer_step_post_hook(after_update)
    if moment == "in forward":
        register_module_forward_hook(in_forward)
    elif moment == "in loading":
        torch.optim.Adam.load_state_dict = load_state_dict
    elif moment == "in the hand-over":
        dist.distributed_c10d.broadcast = broadcast


def train(recipe, folder, fault, moment, restarted):
    """What the recipe prints. Each call of regroup leaves a file."""

    def regroup(regroup=manyworld.regroup):
        (folder / f"regrouping-{dist.get_rank()}").touch()
        regroup()

    manyworld.regroup = regroup
    arm(moment, functools.cache(lambda: os.kill(os.getpid(), fault)), restarted)
    sys.argv = [recipe, f"--steps={STEPS}", *([] if recipe == "ddp" else [str(folder)])]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        RECIPES[recipe].main()
    return output.getvalue()


class Job:
    """Three ranks of a recipe. `faults` has a signal and a moment for each rank to be struck."""

    def __init__(self, start, port, recipe, folder, faults, **environment):
        self._start = functools.partial(
            start, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="3", **environment
        )
        self._recipe, self._folder = recipe, folder
        self._ranks = [self._launch(rank, *faults.get(rank, ())) for rank in RANKS]

    def _launch(self, rank, fault=None, moment=None, restarted=False):
        process = self._start(RANK=str(rank))
        return process.start(train, self._recipe, self._folder, fault, moment, restarted)

    def replace(self, rank, *fault):
        self._ranks[rank].process.join(PATIENCE)
        assert self._ranks[rank].process.exitcode == -KILL
        self._ranks[rank] = self._launch(rank, *fault, restarted=True)

    def signal_once_missed(self, rank, number):
        pid = self._ranks[rank].process.pid
        until(lambda: os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG))
        others = [self._folder / f"regrouping-{other}" for other in RANKS if other != rank]
        until(lambda: all(path.exists() for path in others))
        os.kill(pid, number)

    def outputs(self):
        return [rank.result() for rank in self._ranks]


def digests(outputs):
    return [re.search(r"^weights (\w+)$", output, re.M)[1] for output in outputs]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    @functools.cache
    def run(recipe):
        with rank_factory() as start, reserved_port() as port:
            return digests(Job(start, port, recipe, tmp_path_factory.mktemp(recipe), {}).outputs())

    return run


def assert_carried_on(job, expected):
    outputs = job.outputs()
    assert digests(outputs) == expected
    for output in outputs:
        # The victim can take the end of the step before with it.
        assert int(re.findall(r"from step (\d+)", output)[-1]) >= FATAL_STEP - 1


MOMENTS = ["in forward", "after the update"]


@pytest.mark.parametrize(
    ("recipe", "victim", "moment"),
    every(
        RECIPES,
        RANKS,
        MOMENTS,
        sample=[("pipeline", 0, "in forward"), ("tensor_parallel", 1, "after the update")],
    ),
)
def test_after_a_kill(start, port, tmp_path, undisturbed, recipe, victim, moment):
    job = Job(start, port, recipe, tmp_path, {victim: (KILL, moment)})
    job.replace(victim)
    assert_carried_on(job, undisturbed(recipe))


@pytest.mark.parametrize(
    ("recipe", "victim", "ending"),
    every(RECIPES, RANKS, ["wakes", "is replaced"], sample=[("pipeline", 2, "wakes")]),
)
def test_after_a_freeze(start, port, tmp_path, undisturbed, recipe, victim, ending):
    faults = {victim: (FREEZE, "in forward")}
    job = Job(start, port, recipe, tmp_path, faults, MANYWORLD_TIMEOUT="2")
    job.signal_once_missed(victim, signal.SIGCONT if ending == "wakes" else KILL)
    if ending == "is replaced":
        job.replace(victim)
    assert_carried_on(job, undisturbed(recipe))


@pytest.mark.parametrize(
    ("recipe", "victim", "second"), every(RECIPES, RANKS, RANKS, sample=[("ddp", 0, 1)])
)
def test_after_a_second_kill_in_the_recovery(
    start, port, tmp_path, undisturbed, recipe, victim, second
):
    second_fault = KILL, "in the hand-over" if recipe == "ddp" else "in loading"
    job = Job(start, port, recipe, tmp_path, {second: second_fault, victim: (KILL, "in forward")})
    job.replace(victim, *(second_fault if second == victim else ()))
    job.replace(second)
    assert_carried_on(job, undisturbed(recipe))


def test_the_programs_own_error_is_not_retried():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        carry_on(lambda: torch.ones(1, 3) @ torch.ones(2, 2))


def test_the_manual_prints_the_examples_code():
    root = Path(__file__).parents[2]
    sources = "".join(path.read_text() for path in root.glob("examples/train_*.py"))
    manual = (root / "docs/torch-recipes.md").read_text()
    functions = re.findall(r"^def .*?(?=^```)", manual, re.M | re.S)
    assert functions
    assert [function for function in functions if function not in sources] == []
