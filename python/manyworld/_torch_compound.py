"""The calls of torch's that the library has no single collective for, made of those that it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from ._core import World
from ._torch_receiver import Destination
from ._torch_work import Batch, Operation, wait_for_success
from ._types import ReduceOp

# An average divides by the number of ranks, as gloo's does.
_COMBINE: dict[ReduceOp, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "average": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
}


def _require_alike(tensors: Sequence[Tensor], call: str) -> None:
    if len({(t.shape, t.dtype, t.layout) for t in tensors}) != 1:
        raise ValueError(f"{call} needs one tensor, or several of one shape, dtype and layout")


def _combined(tensors: Sequence[Tensor], op: ReduceOp) -> Tensor:
    _require_alike(tensors, "all_reduce")
    return reduce(_COMBINE[op], [tensor.detach().to(tensors[0].device) for tensor in tensors])


def _copy_when_done(
    operations: Sequence[Operation], copies: Sequence[tuple[Destination, Tensor]]
) -> Operation:
    def copy() -> None:
        for destination, source in copies:
            destination.fill(source)

    return Batch(operations, copy)


def all_gather(
    world: World, outputs: Sequence[Tensor], tensor: Tensor, timeout: float
) -> Operation:
    """The ranks' sizes may differ, as with NCCL's backend."""
    if len({output.numel() for output in outputs}) > 1:
        return world.all_to_all([tensor] * world.size, outputs, timeout=timeout)
    return world.all_gather(tensor, outputs, timeout=timeout)


def reduce_scatter(
    world: World, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, timeout: float
) -> Operation:
    """The ranks' shares may differ in size."""
    if len({tensor.numel() for tensor in inputs}) <= 1 or len(inputs) != world.size:
        return world.reduce_scatter(inputs, output, op, timeout=timeout)
    own = inputs[world.rank].detach().clone(memory_format=torch.contiguous_format)
    if (own.numel(), own.dtype) != (output.numel(), output.dtype):
        raise ValueError(
            f"output must hold {own.numel()} of {own.dtype}, as input_list[{world.rank}] does, "
            f"not {output.numel()} of {output.dtype}"
        )
    copies = [(Destination(output), own)]
    parts = [
        world.reduce(own if root == world.rank else tensor, root, op, timeout=timeout)
        for root, tensor in enumerate(inputs)
    ]
    return _copy_when_done(parts, copies)


def broadcast_several(
    world: World, tensors: Sequence[Tensor], root: int, root_tensor: int, timeout: float
) -> Operation:
    _require_alike(tensors, "broadcast")
    if not 0 <= root_tensor < len(tensors):
        raise ValueError(f"rootTensor must be from 0 to {len(tensors) - 1}, not {root_tensor}")
    source = tensors[root_tensor]
    copies = [(Destination(tensor), source) for tensor in tensors if tensor is not source]
    return _copy_when_done([world.broadcast(source, root, timeout=timeout)], copies)


def all_reduce_several(
    world: World, tensors: Sequence[Tensor], op: ReduceOp, timeout: float
) -> Operation:
    total = _combined(tensors, op)
    copies = [(Destination(tensor), total) for tensor in tensors]
    return _copy_when_done([world.all_reduce(total, op, timeout=timeout)], copies)


def all_gather_several(
    world: World, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], timeout: float
) -> Operation:
    """Each list of outputs gets rank 0's inputs, then rank 1's, and so on."""
    count = world.size * len(inputs)
    if len(outputs) != len(inputs) or any(len(row) != count for row in outputs):
        raise ValueError(f"output_tensors must be {len(inputs)} lists of {count}")
    _require_alike([*inputs, *(tensor for row in outputs for tensor in row)], "all_gather")
    own = torch.stack([tensor.detach().to(inputs[0].device) for tensor in inputs])
    gathered = own.new_empty(count, *inputs[0].shape)
    copies = [(Destination(t), gathered[index]) for row in outputs for index, t in enumerate(row)]
    shares = gathered.chunk(world.size)
    return _copy_when_done([world.all_gather(own, shares, timeout=timeout)], copies)


def all_reduce_sparse(
    world: World, tensors: Sequence[Tensor], op: ReduceOp, timeout: float
) -> Operation:
    """Gathers every rank's entries, and adds them up. It has ended when it returns.

    The entries can be gathered only once their numbers are known, and the program's next collective
    must not come in between.
    """
    if op != "sum":
        raise ValueError(f"a sparse all_reduce takes only ReduceOp.SUM, not {op}")
    own = _combined(tensors, op).coalesce()
    indices, values = own.indices().t(), own.values()
    form = hash((*own.shape, own.sparse_dim()))
    headers = torch.empty(world.size, 2, dtype=torch.int64, device="cpu")
    header = torch.tensor([len(values), form], device="cpu")
    wait_for_success(world.all_gather(header, headers.unbind(), timeout=timeout))
    counts, forms = headers.t().tolist()
    if differing := [rank for rank, other in enumerate(forms) if other != form]:
        raise dist.DistBackendError(
            f"the sparse all_reduce failed: rank {differing[0]} has another shape than "
            f"{tuple(own.shape)}, or another number of sparse dimensions than {own.sparse_dim()}"
        )
    gathered = [part.new_empty(sum(counts), *part.shape[1:]) for part in (indices, values)]
    pairs = zip(gathered, (indices, values), strict=True)
    operation = Batch(
        [all_gather(world, into.split_with_sizes(counts), part, timeout) for into, part in pairs]
    )
    wait_for_success(operation)
    total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=True)
    total = total.coalesce()
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(total)
    return operation
