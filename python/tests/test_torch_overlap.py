"""The torch.distributed backend, with tensors that share memory. torch_cases.py has some more."""

import itertools

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
from torch.distributed.distributed_c10d import _coalescing_manager  # noqa: E402

from manyworld._torch_overlap import overlaps_itself  # noqa: E402
from torch_ranks import init_all, on_all  # noqa: E402
from torch_steps import total  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def reduce_tied_weights():
    weight = torch.ones(2)
    earlier = dist.all_reduce(weight, async_op=True)
    dist.all_reduce_coalesced([weight, weight])
    earlier.wait()
    assert weight.tolist() == [9, 9]

    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce_coalesced([pending, pending])
    assert pending.tolist() == [9, 9]

    first = torch.ones(1)
    second = first if dist.get_rank() == 0 else torch.ones(1)
    dist.all_reduce_coalesced([first, second])
    assert first.item() == second.item() == 3


def test_a_tensor_listed_twice_is_summed_once(shared_trio):
    on_all(shared_trio, reduce_tied_weights)


def scatter_into_a_later_input():
    later, result = torch.ones(3), torch.zeros(1)
    with _coalescing_manager():
        dist.reduce_scatter_tensor(later[:1], torch.full((3,), 100.0))
        dist.reduce_scatter_tensor(result, later)
    return later.tolist(), result.item()


def test_a_coalesced_call_reads_every_input_before_it_writes(shared_trio):
    assert on_all(shared_trio, scatter_into_a_later_input) == [([300, 1, 1], 3)] * 3


def write_twice():
    memory, one, group = torch.ones(6), torch.ones(1), dist.group.WORLD
    cells = list(memory.split(1))
    for call in [
        lambda: dist.all_reduce_coalesced([one, memory[:4], memory[3:]]),
        lambda: dist.all_reduce_coalesced([memory[::2], memory[::3]]),
        lambda: dist.all_gather([one] * 3, cells[0]),
        lambda: dist.all_gather_coalesced([[cell, cell] for cell in cells[:3]], [one, one]),
        lambda: group.allgather_into_tensor_coalesced([memory[:3], memory[2:5]], [one, one]),
        lambda: group.reduce_scatter_tensor_coalesced([one, one], [memory[:3], memory[3:]]),
    ]:
        with pytest.raises(ValueError, match="overlap in memory"):
            call()
    assert memory.tolist() == [1] * 6 and one.item() == 1


def test_outputs_that_overlap_are_refused_before_any_part_starts(shared_trio):
    shared_trio[0].call(write_twice)
    assert on_all(shared_trio, total) == [111] * 3


def collect_in_place(length):
    """Each call with its input and output in one buffer must give what it gives with two."""
    calls = [
        (dist.all_gather_into_tensor, 3 * length, length),
        (dist.reduce_scatter_tensor, length, 3 * length),
        (dist.all_to_all_single, 3 * length, 3 * length),
    ]
    for (call, written, read), shift in itertools.product(calls, (-length, -1, 0, 1, length)):
        memory = torch.arange(5 * length) + 7 * dist.get_rank()
        output, source = memory[length:][:written], memory[length + shift :][:read]
        expected = torch.empty_like(output)
        call(expected, source.clone())
        call(output, source)
        assert output.equal(expected), (call.__name__, shift)


@pytest.mark.parametrize("backend", ["auto", "gloo"])
def test_the_input_of_a_collective_may_overlap_its_output(start, tcp, backend):
    ranks = [start() for _ in range(3)]
    init_all(ranks, tcp, pg_options={"backend": backend})
    for length in (4, 20_000):
        on_all(ranks, collect_in_place, length)


def test_overlap_within_a_tensor_is_found_exactly():
    addresses = torch.arange(100)
    for shape in itertools.product((0, 1, 2, 3), repeat=3):
        for strides in itertools.product((0, 1, 2, 3, 7), repeat=3):
            view = addresses.as_strided(shape, strides)
            repeats = len(set(view.flatten().tolist())) < view.numel()
            assert overlaps_itself(view) == repeats, (shape, strides)
