"""What the tests of the torch backend ask their ranks to do."""

import torch
import torch.distributed as dist

import manyworld
from manyworld._torch_group import backend_of
from torch_ranks import until

#: In a rank: its groups and works, by name.
kept = {}


def send(value, dst, group=None, tag=0, length=1):
    dist.send(torch.full((length,), value), dst, kept.get(group), tag)


def recv(src=None, group=None, tag=0, length=1):
    tensor = torch.zeros(length, dtype=torch.int64)
    return dist.recv(tensor, src, kept.get(group), tag), tensor[-1].item()


def post(name, src=None, tag=0):
    tensor = torch.zeros(1, dtype=torch.int64)
    kept[name] = dist.irecv(tensor, src, tag=tag), tensor


def collect(name):
    work, tensor = kept.pop(name)
    work.wait()
    return work._source_rank(), tensor.item()


def total(group=None):
    tensor = torch.tensor(10 ** dist.get_rank())
    dist.all_reduce(tensor, group=kept.get(group))
    return tensor.item()


def new_group(name, ranks, **options):
    kept[name] = dist.new_group(ranks, **options)


def regroup_and_total(group=None):
    manyworld.regroup(kept.get(group))
    return total(group)


def await_session(rank, present=True, group=None):
    world = backend_of(kept.get(group, dist.group.WORLD)).world
    until(lambda: (world.peer(rank) is not None) == present)
