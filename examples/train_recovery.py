"""What the training recipes share: starting again after a loss, and checkpoints to start from.

See docs/torch-recipes.md.
"""

from __future__ import annotations

import argparse
import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import manyworld

WIDTH = 16


def carry_on(attempt: Callable[[], None]) -> None:
    """Calls `attempt` until it returns, and waits for the lost rank after each loss."""
    while True:
        try:
            return attempt()
        except RuntimeError as error:
            # torch turns the error of a future, as in DDP, into a plain RuntimeError.
            if not isinstance(error, dist.DistBackendError) and "regroup()" not in str(error):
                raise
            print(error)
        manyworld.regroup()


class Checkpoints:
    """This rank's part of the model and optimizer, in a folder that its replacement can read.

    A rank removes a checkpoint only once all have a newer one. So there is always a step that every
    rank can go back to, whenever a loss comes.
    """

    def __init__(
        self, folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        self._folder = folder / f"rank-{dist.get_rank()}"
        self._model = model
        self._optimizer = optimizer
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._steps():
            self._write(0)

    def save(self, step: int) -> None:
        """Every rank calls it, with the number of steps that are done."""
        self._write(step)
        dist.barrier()
        self._keep_only(step)

    def roll_back(self) -> int:
        """Every rank calls it. Loads the newest checkpoint that all have, and returns its step."""
        newest = torch.tensor(max(self._steps()))
        dist.all_reduce(newest, dist.ReduceOp.MIN)
        step = int(newest)
        model_state, optimizer_state = torch.load(self._folder / f"{step}.pt")
        self._model.load_state_dict(model_state)
        self._optimizer.load_state_dict(optimizer_state)
        self._keep_only(step)
        return step

    def _steps(self) -> list[int]:
        return [int(path.stem) for path in self._folder.glob("*.pt")]

    def _write(self, step: int) -> None:
        unfinished = self._folder / "unfinished"
        torch.save([self._model.state_dict(), self._optimizer.state_dict()], unfinished)
        unfinished.replace(self._folder / f"{step}.pt")

    def _keep_only(self, step: int) -> None:
        for other in set(self._steps()) - {step}:
            (self._folder / f"{other}.pt").unlink()


def argument_parser(description: str, *, checkpoints: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=2000, help="how many steps to train")
    if checkpoints:
        parser.add_argument("folder", type=Path, help="for checkpoints; a run resumes from them")
    return parser


def batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets. A step that is taken again must get the same."""
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.flip(1).sin()


def make_block() -> torch.nn.Sequential:
    return torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 48), torch.nn.Tanh(), torch.nn.Linear(48, WIDTH)
    )


def print_digest(weights: list[torch.Tensor]) -> None:
    digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in weights))
    print(f"weights {digest.hexdigest()[:16]}")
