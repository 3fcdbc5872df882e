"""For torchrun: uses the backend with no import of Manyworld, and then starts ranks by spawn."""

import os
import sys

import torch
import torch.distributed as dist


def sum_of_ranks():
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    return total.item()


def spawned(_, method):
    dist.init_process_group("manyworld", method, rank=1, world_size=2)
    sum_of_ranks()


if __name__ == "__main__":
    assert "manyworld" not in sys.modules
    rank = int(os.environ["RANK"])
    totals = []
    for _ in range(2):
        dist.init_process_group("manyworld")
        totals.append(sum_of_ranks())
        dist.destroy_process_group()
    if rank == 0:
        method = f"file://{sys.argv[1]}"
        child = torch.multiprocessing.spawn(spawned, (method,), join=False)
        dist.init_process_group("manyworld", method, rank=0, world_size=2)
        totals.append(sum_of_ranks())
        assert child.join()
    sys.stdout.write(f"rank {rank}: {totals}\n")
