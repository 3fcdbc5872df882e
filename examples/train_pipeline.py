#!/usr/bin/env python3
"""Trains with torch.distributed.pipelining, a stage per rank, and carries on when one is restarted.

See docs/torch-recipes.md.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import manyworld
from train_recovery import Checkpoints, argument_parser, batch, carry_on, make_block, print_digest

MICROBATCHES = 4


def main() -> None:
    options = argument_parser(__doc__, checkpoints=True).parse_args()
    dist.init_process_group("manyworld")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = make_block()
    optimizer = torch.optim.Adam(model.parameters())
    checkpoints = Checkpoints(options.folder, model, optimizer)

    def attempt() -> None:
        first_step = checkpoints.roll_back()
        manyworld.discard_messages()  # What the failed step had sent must not reach the next.
        print(f"training from step {first_step}")
        # Both are new on every rank, since a new stage asks its neighbours for their shapes.
        stage = PipelineStage(model, rank, size, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, MICROBATCHES, torch.nn.functional.mse_loss)
        for step in range(first_step, options.steps):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            schedule.step(*([inputs] if stage.is_first else []), target=targets)
            optimizer.step()
            checkpoints.save(step + 1)

    carry_on(attempt)
    print_digest(list(model.parameters()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
