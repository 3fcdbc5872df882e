#!/usr/bin/env python3
"""Trains with each layer split over the ranks, and carries on when one is restarted.

See docs/torch-recipes.md.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from train_recovery import Checkpoints, argument_parser, batch, carry_on, make_block, print_digest


def main() -> None:
    options = argument_parser(__doc__, checkpoints=True).parse_args()
    dist.init_process_group("manyworld")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = make_block()
    # Each rank cuts its part from its own copy. By default rank 0 would scatter the weights, and a
    # replacement would wait for that alone.
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, mesh, plan, src_data_rank=None)
    optimizer = torch.optim.Adam(model.parameters())
    checkpoints = Checkpoints(options.folder, model, optimizer)

    def attempt() -> None:
        first_step = checkpoints.roll_back()
        print(f"training from step {first_step}")
        for step in range(first_step, options.steps):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            checkpoints.save(step + 1)

    carry_on(attempt)
    print_digest([part.to_local() for part in model.parameters() if isinstance(part, DTensor)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
