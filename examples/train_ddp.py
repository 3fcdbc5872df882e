#!/usr/bin/env python3
"""Trains with DistributedDataParallel, and carries on when a rank is restarted.

See docs/torch-recipes.md.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from train_recovery import argument_parser, batch, carry_on, make_block, print_digest


def catch_up(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> int:
    """Takes the state of the rank that has got furthest, and returns its step."""
    steps = [0] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    state = [model.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, src=steps.index(max(steps)))
    model.load_state_dict(state[0])  # Only once all of it has come, so a second loss does no harm.
    optimizer.load_state_dict(state[1])
    return max(steps)


def main() -> None:
    options = argument_parser(__doc__, checkpoints=False).parse_args()
    dist.init_process_group("manyworld")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = make_block()
    optimizer = torch.optim.Adam(model.parameters())
    step = 0

    def attempt() -> None:
        nonlocal step
        step = catch_up(model, optimizer, step)
        print(f"training from step {step}")
        ddp = DistributedDataParallel(model, init_sync=False)
        while step < options.steps:
            inputs, targets = batch(step * size + rank)
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.mse_loss(ddp(inputs), targets))
            optimizer.step()
            step += 1

    carry_on(attempt)
    print_digest(list(model.parameters()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
