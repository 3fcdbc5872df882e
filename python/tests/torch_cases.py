"""Uses of torch.distributed on three ranks, whose results must not depend on the backend."""

import warnings
from datetime import timedelta

import numpy
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

SIZE = 3
CASES = {}
OLD_TORCH = torch.__version__ < "2.14"
BEYOND_OLD_GLOO = {"broadcast", "short_forms_and_keywords", "all_to_all"}
Op = dist.ReduceOp


def case(function):
    CASES[function.__name__] = function
    return function


class Inputs:
    """Seeded tensors. They hold small whole numbers, so that no order of a sum rounds."""

    def __init__(self, device):
        self.rank = dist.get_rank()
        self.next, self.previous = (self.rank + 1) % SIZE, (self.rank - 1) % SIZE
        self.device = device
        self.generator = torch.Generator().manual_seed(self.rank)

    def new(self, *shape, dtype=torch.float32):
        values = torch.randint(0, 6, shape, generator=self.generator).to(dtype)
        return (values * (1 + 2j) if dtype.is_complex else values).to(self.device)

    def blank(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=self.device)


def run_all(device):
    warnings.simplefilter("ignore", FutureWarning)
    old_gloo = dist.get_backend() == "gloo" and OLD_TORCH
    names = [name for name in CASES if not (old_gloo and name in BEYOND_OLD_GLOO)]
    results = {name: CASES[name](Inputs(device)) for name in names}
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results)


DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
DTYPES += [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]


@case
def send_and_recv(t):
    got = []
    for dtype in DTYPES:
        for shape in [(), (0,), (5,), (2, 3), (300, 300)]:
            sent = dist.isend(t.new(*shape, dtype=dtype), t.next)
            got.append(t.blank(*shape, dtype=dtype))
            assert dist.recv(got[-1], t.previous) == t.previous
            sent.wait()
    return got


@case
def receive_in_another_shape(t):
    got = t.blank(3, 2), t.blank()
    works = [dist.irecv(tensor, t.previous) for tensor in got]
    dist.send(t.new(6), t.next)
    dist.send(t.new(1, 1), t.next)
    for work in works:
        work.wait()
    return got


@case
def tags(t):
    sends = [dist.isend(t.new(4), t.next, tag=tag) for tag in (1, 2, 1)]
    got = [t.blank(4) for _ in range(3)]
    for tensor, tag in zip(got, (2, 1, 1), strict=True):
        dist.recv(tensor, t.previous, tag=tag)
    for work in sends:
        work.wait()
    return got


@case
def any_source_with_tags(t):
    sizes = {7: 3, 8: 50_000}
    if t.rank != 0:
        for work in [dist.isend(t.new(sizes[tag]), 0, tag=tag) for tag in (7, 8) * 10]:
            work.wait()
        return []
    got = {(tag, rank): [] for tag in sizes for rank in (1, 2)}
    for tag in [8] * 20 + [7] * 20:
        tensor = t.blank(sizes[tag])
        got[tag, dist.recv(tensor, tag=tag)].append(tensor)
    return got


@case
def batch_isend_irecv(t):
    got = t.blank(40_000), t.blank(2)
    operations = [
        dist.P2POp(dist.isend, t.new(40_000), t.next),
        dist.P2POp(dist.isend, t.new(2), t.previous, tag=3),
        dist.P2POp(dist.irecv, got[0], t.previous),
        dist.P2POp(dist.irecv, got[1], t.next, tag=3),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return got


@case
def broadcast(t):
    tensors = [t.new(4, 5, dtype=dtype) for dtype in DTYPES] + [t.new(200_000), t.new(0), t.new()]
    for index, tensor in enumerate(tensors):
        dist.broadcast(tensor, index % SIZE)
    return tensors


@case
def all_reduce(t):
    real = [dtype for dtype in DTYPES if not dtype.is_complex and dtype != torch.bool]
    calls = [(op, dtype) for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX) for dtype in real]
    calls += [(op, torch.int32) for op in (Op.BAND, Op.BOR, Op.BXOR)]
    calls += [(Op.SUM, torch.complex64), (Op.AVG, torch.float64), (Op.MAX, torch.bool)]
    tensors = [t.new(7, 3, dtype=dtype) for _, dtype in calls]
    for tensor, (op, _) in zip(tensors, calls, strict=True):
        dist.all_reduce(tensor, op)
    tensors += [t.new(300_001), t.new(), t.new(4, 6).t(), t.new(3).requires_grad_()]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors[-4:]]:
        work.wait()
    return tensors


@case
def sparse_all_reduce(t):
    dense = [t.new(5, 3) * (t.new(5, 1) > 3), t.new(4, 4) * (t.rank != 1), t.blank(2)]
    tensors = [tensor.to_sparse(1) for tensor in dense] + [dense[1].to_sparse()]
    for tensor in tensors:
        dist.all_reduce(tensor)
    torch.manual_seed(0)
    table = torch.nn.Embedding(6, 2, sparse=True).to(t.device)
    DistributedDataParallel(table)(t.new(3, dtype=torch.int64)).sum().backward()
    return [tensor.to_dense() for tensor in [*tensors, table.weight.grad]]


@case
def several_tensors_per_rank(t):
    group, options = dist.group.WORLD, dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 2, 1
    summed, greatest, broadcast = ([t.new(4), t.new(4)] for _ in range(3))
    gathered = [[t.blank(4) for _ in range(2 * SIZE)] for _ in range(2)]
    group.allreduce(summed).wait()
    group.allreduce(greatest, Op.MAX).wait()
    group.broadcast(broadcast, options).wait()
    group.allgather(gathered, [t.new(4), t.new(4)]).wait()
    return summed, greatest, broadcast, gathered


@case
def short_forms_and_keywords(t):
    group, limit = dist.group.WORLD, timedelta(seconds=60)
    tensors, gathered = [t.new(2) for _ in range(4)], [t.blank(2) for _ in range(SIZE)]
    group.allreduce(tensors[0], Op.MAX, limit).wait()
    group.allreduce(tensor=tensors[1], op=Op.MIN, timeout=limit).wait()
    group.broadcast(tensors[2], root=numpy.int64(1), timeout=limit).wait()
    group.scatter(tensors[3], [t.new(2) for _ in range(SIZE)] if t.rank == 2 else [], 2).wait()
    group.allgather(input_tensor=t.new(2), output_tensors=gathered, timeout=limit).wait()
    group.barrier(timeout=limit).wait()
    group.monitored_barrier(limit, wait_all_ranks=True)
    return tensors, gathered


@case
def integer_like_arguments(t):
    got = [t.blank(SIZE), t.blank(2), t.blank(2)]
    dist.all_to_all_single(got[0], t.new(SIZE), numpy.ones(SIZE, int), [torch.tensor(1)] * SIZE)
    for tensor, src in zip(got[1:], (numpy.int32(t.previous), None), strict=True):
        sent = dist.isend(t.new(2), numpy.int64(t.next), tag=numpy.uint8(5))
        dist.recv(tensor, src, tag=numpy.int64(5))
        sent.wait()
    return got


@case
def reduce(t):
    tensors = [t.new(9) for _ in range(SIZE)]
    for root, op in enumerate((Op.SUM, Op.MAX, Op.PRODUCT)):
        dist.reduce(tensors[root], root, op)
    return tensors[t.rank]


@case
def gather_and_scatter(t):
    gathered = [t.blank(2, 3) for _ in range(SIZE)] if t.rank == 1 else None
    dist.gather(t.new(2, 3), gathered, 1)
    scattered = t.blank(30_000)
    dist.scatter(scattered, [t.new(30_000) for _ in range(SIZE)] if t.rank == 2 else None, 2)
    return gathered or [], scattered


@case
def all_gather(t):
    listed, joined, in_place = [t.blank(2, 3) for _ in range(SIZE)], t.blank(6, 3), t.new(12)
    dist.all_gather(listed, t.new(2, 3))
    dist.all_gather_into_tensor(joined, t.new(2, 3))
    dist.all_gather_into_tensor(in_place, in_place.chunk(SIZE)[t.rank])
    return listed, joined, in_place


@case
def reduce_scatter(t):
    listed, joined, in_place = t.blank(5), t.blank(2, 4), t.new(12)
    op = Op.SUM if OLD_TORCH else Op.MAX  # An old gloo gives other values for MAX.
    dist.reduce_scatter(listed, [t.new(5) for _ in range(SIZE)], op)
    dist.reduce_scatter_tensor(joined, t.new(6, 4))
    dist.reduce_scatter_tensor(in_place.chunk(SIZE)[t.rank], in_place)
    return listed, joined, in_place.chunk(SIZE)[t.rank]


@case
def all_to_all(t):
    listed, even = [t.blank(4) for _ in range(SIZE)], t.blank(6, 2)
    dist.all_to_all(listed, [t.new(4) for _ in range(SIZE)])
    dist.all_to_all_single(even, t.new(6, 2))
    incoming = [(2 * rank + t.rank) % 4 for rank in range(SIZE)]
    outgoing = [(2 * t.rank + rank) % 4 for rank in range(SIZE)]
    uneven = t.blank(sum(incoming), 2)
    dist.all_to_all_single(uneven, t.new(sum(outgoing), 2), incoming, outgoing)
    return listed, even, uneven


@case
def coalesced(t):
    reduced = [t.new(3), t.new(2, 2), t.new(5), t.new(1)]
    dist.all_reduce_coalesced(reduced[:2], async_op=True).wait()
    with _coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(reduced[2], Op.MAX)
        dist.all_reduce(reduced[3], Op.MAX)
    manager.wait()
    gathered = [[t.blank(2), t.blank(3)] for _ in range(SIZE)]
    dist.all_gather_coalesced(gathered, [t.new(2), t.new(3)])
    joined, parts = [t.blank(6), t.blank(9)], [t.blank(2), t.blank(3)]
    with _coalescing_manager():
        for tensor in joined:
            dist.all_gather_into_tensor(tensor, t.new(len(tensor) // SIZE))
    with _coalescing_manager():
        for tensor in parts:
            dist.reduce_scatter_tensor(tensor, t.new(len(tensor) * SIZE))
    return reduced, gathered, joined, parts


@case
def tied_weights_in_a_coalesced_all_reduce(t):
    got = []
    for rows in (4, 20_000):
        weight, flat, grid = t.new(rows, 3), t.new(rows), t.new(rows, 3)
        dist.all_reduce_coalesced([weight, t.new(2), weight, weight.t()])
        dist.all_reduce_coalesced([flat[1:3], flat, flat[::2]])
        dist.all_reduce_coalesced([grid[:, 0], grid[:, 1], grid[:, 0]])
        with _coalescing_manager():
            dist.all_reduce(flat)
            dist.all_reduce(flat)
        got += [weight, flat, grid]
    return got


@case
def coalesced_outputs_that_are_later_inputs(t):
    gathered = [[t.new(2), t.new(2)] for _ in range(SIZE)]
    dist.all_gather_coalesced(gathered, [t.new(2), gathered[0][0]])
    first, second = t.new(2 * SIZE), t.blank(2 * SIZE)
    with _coalescing_manager():
        dist.all_gather_into_tensor(first, t.new(2))
        dist.all_gather_into_tensor(second, first[:2])
    return gathered, first, second


@case
def objects(t):
    mine = {"rank": t.rank, "text": "x" * 1000 * t.rank}
    everyone, gathered = [None] * SIZE, [None] * SIZE if t.rank == 1 else None
    broadcast, scattered, passed = [mine, t.rank], [None], [None, None]
    dist.all_gather_object(everyone, mine)
    dist.gather_object(mine, gathered, 1)
    dist.broadcast_object_list(broadcast, 2)
    dist.scatter_object_list(scattered, ["a", ["b"], 3.0] if t.rank == 0 else None, 0)
    if t.rank == 0:
        dist.send_object_list([mine, "more"], 2)
    elif t.rank == 2:
        dist.recv_object_list(passed, 0)
    return repr((everyone, gathered, broadcast, scattered, passed))


@case
def futures_and_barrier(t):
    work = dist.all_reduce(t.new(100_000), async_op=True)
    doubled = work.get_future().then(lambda ended: ended.value()[0] * 2).wait()
    dist.barrier()
    assert work.wait() and work.is_completed()
    return doubled, work.result()


@case
def new_group(t):
    got = []
    for ranks in ([0, 2], [1, 2], [1], [1, 2]):
        group = dist.new_group(ranks)
        if t.rank not in ranks:
            continue
        got += [t.new(3), t.new(3)]
        dist.all_reduce(got[-2], group=group)
        if t.rank == 2:
            assert dist.recv(got[-1], group=group) == ranks[0]
        elif len(ranks) == 2:
            dist.send(got[-1], 2, group=group)
        got.append(torch.tensor([dist.get_rank(group), dist.get_world_size(group)]))
        dist.barrier(group)
        dist.destroy_process_group(group)
    return got


@case
def device_mesh(t):
    group = init_device_mesh(torch.device(t.device).type, (SIZE, 1)).get_group(0)
    results = [
        functional.all_reduce(t.new(4), "sum", group),
        functional.all_gather_tensor(t.new(2), 0, group),
        functional.reduce_scatter_tensor(t.new(6), "sum", 0, group),
        functional.all_to_all_single(t.new(6), None, None, group),
        functional.broadcast(t.new(2), 1, group),
    ]
    return [functional.wait_tensor(result) + 0 for result in results]


@case
def state_dict_from_rank_0(t):
    torch.manual_seed(t.rank)
    model = torch.nn.Linear(3, 2).to(t.device)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, model.state_dict() if t.rank == 0 else {}, options=options)
    return dict(model.state_dict())


def train(t, hook=None, state=None, **options):
    torch.manual_seed(t.rank)  # Different weights, until DDP has broadcast rank 0's.
    layers = torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 4)).double().to(t.device)
    wrapped = DistributedDataParallel(model, **options)
    if hook:
        wrapped.register_comm_hook(state, hook)
    for _ in range(6):
        model.zero_grad()
        (wrapped(t.new(10, 8).double()) - t.new(10, 4)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
    return dict(model.state_dict())


@case
def ddp(t):
    return train(t, bucket_cap_mb=0.0005), train(t, find_unused_parameters=True)


@case
def ddp_with_uneven_inputs(t):
    got = []
    for divide_by_all in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2).double().to(t.device)
        wrapped = DistributedDataParallel(model, find_unused_parameters=not divide_by_all)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with wrapped.join(divide_by_initial_world_size=divide_by_all):
            for _ in range(2 + t.rank):
                optimizer.zero_grad()
                loss = wrapped(t.new(5, 4).double()).square().mean()
                loss.backward()
                optimizer.step()
        got.append(dict(model.state_dict()))
    return got


@case
def ddp_with_hooks(t):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    return train(t, default_hooks.allreduce_hook), train(t, powerSGD_hook.powerSGD_hook, state)
