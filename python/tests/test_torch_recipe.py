"""The manual's DDP recipe, as it is printed, trains to the same weights through restarts."""

import os
import re
import signal
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from torch_ranks import PATIENCE, init, init_all, on_all, rank_factory  # noqa: E402

PAGE = (Path(__file__).parents[2] / "docs/torch.md").read_text()
(RECIPE,) = [code for code in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "def train" in code]
STEPS, FATAL_STEP = 8, 4


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_hand_over(steps_taken):
    """Kills this rank in the broadcast of the state, unless that is the job's very first."""
    group = dist.group.WORLD
    broadcast = group.broadcast

    def fatal_broadcast(tensors, opts):
        work = broadcast(tensors, opts)
        if tensors[0].dtype == torch.uint8 and steps_taken():
            die()
        return work

    group.broadcast = fatal_broadcast


def train(dies_at_step=None, dies_in_hand_over=False, restarted=False):
    """The steps that this process began, and its final weights."""
    rank, began = dist.get_rank(), []
    torch.manual_seed(rank + (100 if restarted else 0))
    layers = torch.nn.Linear(8, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 2)
    model = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def compute_loss(ddp, step):
        began.append(step)
        if step == dies_at_step:
            die()
        generator = torch.Generator().manual_seed(3 * step + rank)
        return ddp(torch.randn(5, 8, generator=generator).double()).square().mean()

    if dies_in_hand_over:
        die_in_hand_over(lambda: restarted or began)
    recipe = {}
    exec(RECIPE, recipe)
    recipe["train"](model, optimizer, compute_loss, STEPS)
    return began, [weight.tolist() for weight in model.parameters()]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with rank_factory() as start:
        ranks = [start() for _ in range(3)]
        init_all(ranks, f"file://{tmp_path_factory.mktemp('recipe')}/store")
        return on_all(ranks, train)[0][1]


@pytest.mark.parametrize("second", [None, 0, 1, 2])
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_training_goes_on_from_the_furthest_rank(start, trio, tcp, undisturbed, victim, second):
    def replace(index, **faults):
        trio[index].process.join(PATIENCE)
        assert trio[index].process.exitcode == -signal.SIGKILL
        trio[index] = start()
        trio[index].call(init, tcp, index, 3)
        trio[index].start(train, restarted=True, **faults)

    for index, rank in enumerate(trio):
        rank.start(train, FATAL_STEP if index == victim else None, index == second != victim)
    replace(victim, dies_in_hand_over=second == victim)
    if second is not None:
        replace(second)
    for index, rank in enumerate(trio):
        began, weights = rank.result()
        assert weights == undisturbed
        assert began == sorted(began)
        # The victim can take the end of the step before with it.
        assert index not in (victim, second) or began[0] >= FATAL_STEP - 1


def train_with_a_bug():
    recipe, model = {}, torch.nn.Linear(2, 2)
    exec(RECIPE, recipe)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        recipe["train"](model, optimizer, lambda ddp, step: ddp(torch.ones(1, 3)).sum(), STEPS)


def test_the_programs_own_error_is_not_retried(trio):
    on_all(trio, train_with_a_bug)
