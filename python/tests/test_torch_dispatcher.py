"""The torch.distributed backend among torch's tools: tracers, the profiler and other backends."""

import logging.handlers
from collections import Counter

import pytest

import manyworld

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
from torch.distributed._shard import sharded_tensor, sharding_spec  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from manyworld._torch_features import PYTHON_BACKENDS, WHOLE_WORKS  # noqa: E402
from torch_ranks import init_all, on_all  # noqa: E402
from torch_steps import kept, recv, send, total  # noqa: E402

needs_dispatcher = pytest.mark.skipif(not WHOLE_WORKS, reason="this torch needs the adapter")


def step(tensor):
    result, rank = tensor + 1, dist.get_rank()
    dist.all_reduce(result)
    sent = dist.isend(result, (rank + 1) % 3)
    dist.recv(torch.empty_like(result), (rank - 1) % 3)
    sent.wait()
    return result


def profile_a_step():
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        step(torch.ones(2))
    events = [event for event in profile.function_events if event.name.startswith("manyworld:")]
    return {event.name: (event.input_shapes, event.is_async) for event in events}


def test_the_profiler_shows_each_call(shared_trio):
    expected = {f"manyworld:{call}": ([[2]], True) for call in ("all_reduce", "send", "recv")}
    assert on_all(shared_trio, profile_a_step) == [expected] * 3


def trace_a_step():
    graph = make_fx(step)(torch.ones(2)).graph
    return [str(node.target) for node in graph.nodes if "c10d" in str(node.target)]


def count_hooked_calls():
    group, calls = dist.new_group(), Counter()
    group.register_pre_hook(1, lambda call: calls.update([call.name.name]))
    sent = dist.isend(torch.ones(1), (dist.get_rank() + 1) % 3, group)
    dist.recv(torch.ones(1), None, group)
    sent.wait()
    return calls.total()


@needs_dispatcher
def test_tracers_and_hooks_see_collectives_and_messages(shared_trio):
    expected = ["c10d.allreduce_.default", "c10d.send.default", "c10d.recv_.default"]
    assert on_all(shared_trio, trace_a_step) == [expected] * 3
    assert on_all(shared_trio, count_hooked_calls) == [2] * 3


def train_compiled():
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model = torch.compile(ddp, backend="eager")
    for _ in range(2):  # DDP broadcasts its buckets in the second.
        model(torch.ones(1, 1)).sum().backward()
    return ddp.module.weight.grad.item()


def test_a_compiled_ddp_trains(start, tcp):
    rank = start()  # The compiler takes each rank seconds to start.
    init_all([rank], tcp)
    assert rank.call(train_compiled) == 2


def use_coalesced_functional_collectives():
    ones, group = [torch.ones(3), torch.ones(6)], dist.group.WORLD
    results = [
        *functional.all_reduce_coalesced(ones, "sum", group),
        *functional.all_gather_into_tensor_coalesced(ones, group),
        *functional.reduce_scatter_tensor_coalesced(ones, "sum", [0, 0], group),
    ]
    dist.all_reduce(torch.ones(1, device="meta"))
    return [result.sum().item() for result in results]


def test_coalesced_functional_collectives(shared_trio):
    assert on_all(shared_trio, use_coalesced_functional_collectives) == [[9, 18, 9, 18, 3, 6]] * 3


def gather_shards():
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(3)])
    whole = torch.zeros(3, 2) if dist.get_rank() == 0 else None
    sharded_tensor.ones(spec, 3, 2).gather(0, whole)
    return whole is None or bool(whole.all()), torch.cuda.is_initialized()


def test_a_program_on_the_cpu_does_not_start_cuda(shared_trio):
    assert on_all(shared_trio, gather_shards) == [(True, False)] * 3


def warnings_about(devices):
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("manyworld").addHandler(log)
    for device in devices:
        dist.group.WORLD.backend._warn_if_staged(torch.device(device))
    return [record.getMessage() for record in log.buffer if "staged" in record.getMessage()]


def test_each_gpu_that_the_group_lacks_is_warned_about_once(shared_trio):
    first, second = shared_trio[0].call(warnings_about, ["cuda:1", "cuda:1", "cuda:0"])
    assert "cuda:1" in first and "device_id" in first and "cuda:0" in second


def split():
    kept["half"] = dist.split_group(split_ranks=[[0, 2], [1]])
    return total("half")


@needs_dispatcher
def test_split_group(shared_trio):
    assert on_all(shared_trio, split) == [101, 10, 101]


def backends_by_device():
    manyworld.regroup()
    return [dist.group.WORLD._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]


@pytest.mark.skipif(not PYTHON_BACKENDS, reason="this torch gives the backend every device")
def test_another_backend_can_have_the_cuda_tensors(start, tcp):
    ranks = [start(), start()]
    init_all(ranks, tcp, "cpu:manyworld,cuda:gloo")
    assert on_all(ranks, backends_by_device) == [["manyworld", "gloo"]] * 2
    assert on_all(ranks, total) == [11, 11]
    ranks[0].call(send, 5, 1)
    assert ranks[1].call(recv, 0) == (0, 5)
    ranks[0].kill()
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        ranks[1].call(total)
