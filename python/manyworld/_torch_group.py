"""Group: a torch.distributed ProcessGroup that is one world."""

# One method here serves all the overloads that torch declares.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ._core import World
from ._torch_overlap import protect_inputs, reduce_each_element_once
from ._torch_receiver import Receiver, flat
from ._torch_work import Batch, Operation, ScalarWork, Transfer, Work, is_lone_scalar, torch_error
from ._types import TORCH_OPERATORS, ReduceOp, Seconds
from .errors import ClosedError, Error, ForkedError

_BY_TYPE = {getattr(dist.ReduceOp, name): ours for name, ours in TORCH_OPERATORS.items()}
#: DDP needs one for each model, from its forward pass until its backward pass.
_MAX_DROPPED_SCALARS = 1024


def _unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"the backend manyworld does not support {what}")


def _operator(opts: Any) -> ReduceOp:
    """torch's methods take either their options or a bare operator."""
    if opts is None:
        return "sum"
    op = getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    return _BY_TYPE.get(kind) or _unsupported(f"ReduceOp.{kind.name}")


def _root(opts: Any) -> int:
    root: int = 0 if opts is None else getattr(opts, "rootRank", opts)
    return root


def _only(tensors: Sequence[Tensor] | Tensor, call: str) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        _unsupported(f"{call} with {len(tensors)} tensors on one rank")
    return tensors[0]


def _only_list(lists: Sequence[Any], call: str) -> list[Tensor]:
    """Also takes the list itself, and nothing at all from a rank that is not the root."""
    if not lists or isinstance(lists[0], Tensor):
        return list(lists)
    if len(lists) != 1:
        _unsupported(f"{call} with {len(lists)} lists on one rank")
    return list(lists[0])


def _shares(tensor: Tensor, name: str, count: int, rows: Sequence[int] = ()) -> list[Tensor]:
    """Views of `tensor` for `count` ranks: equal ones, or with these numbers of rows."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"{name} must be dense, and has the layout {tensor.layout}")
    tensor = tensor.detach()
    if not rows and tensor.is_contiguous():
        tensor = tensor.view(-1)
    length = tensor.size(0) if tensor.dim() else 0
    if not rows:
        if length % count:
            raise ValueError(f"{name} cannot be cut into {count} equal parts: it has {length}")
        rows = [length // count] * count
    elif len(rows) != count or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"the split sizes of {name} must be {count} numbers that add up to {length}, "
            f"not {list(rows)}"
        )
    return list(tensor.split_with_sizes(rows))


class Group(dist.ProcessGroup):
    """torch calls these methods by name, from Python and from C++."""

    # What torch asks of the result of `_get_backend`.
    supports_splitting = supports_coalescing = False
    supports_shrinking = supports_time_estimate = False

    def __init__(
        self, world: World, description: Any, logger: logging.Logger, on_close: Callable[[], None]
    ) -> None:
        super().__init__(world.rank, world.size)  # type: ignore[call-arg, unused-ignore]
        self.world = world
        self.receiver = Receiver(world)
        self._lines = self.receiver.lines
        self._logger = logger
        self._on_close = on_close
        self._name = self._description = ""
        self._coalesced: list[Operation] | None = None
        self._dropped_scalars: deque[ScalarWork] = deque(maxlen=_MAX_DROPPED_SCALARS)
        self._store = description.store
        self.set_timeout(description.timeout)

    def __repr__(self) -> str:
        return f"<manyworld group {self.world.name!r}, rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return "manyworld"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # Just before torch registers a group that has devices, it attaches its flight recorder,
        # which raises for a group without a C++ backend.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        # To torch, zero means no limit.
        self._timeout = (timeout or timedelta(days=3650)).total_seconds()

    def shutdown(self) -> None:
        try:
            self.world.leave().wait()
        except (ClosedError, ForkedError):
            pass
        except Error as error:
            # To raise would stop torch from destroying the other groups, and so from starting anew.
            self._logger.error("destroy_process_group: %s", error)
        finally:
            self._release()

    def abort(self) -> None:
        # It fails if it had to cut something off, and has left all the same.
        with contextlib.suppress(Error):
            self.world.leave(timeout=0).wait()
        self._release()

    def _release(self) -> None:
        self._dropped_scalars.clear()
        self._store = None  # On rank 0 it holds the port.
        self._on_close()

    def regroup(self, timeout: Seconds | None) -> None:
        try:
            self.world.regroup(timeout=self._timeout if timeout is None else timeout).wait()
        except Error as error:
            raise torch_error(error) from error

    # Messages. A flat tensor takes the shortest path, where each further call would show.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Transfer:
        tensor = tensors[0] if len(tensors) == 1 else _only(tensors, "send")
        operation = self.world.send(tensor if tensor.ndim == 1 else flat(tensor), dstRank, tag=tag)
        if self._coalesced is not None:
            self._coalesced.append(operation)
        return Transfer(operation, tensors, self._timeout)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Transfer:
        tensor = tensors[0] if len(tensors) == 1 else _only(tensors, "recv")
        operation: Operation
        if srcRank is None or tag in self._lines:
            operation = self.receiver.receive(tensor, srcRank, tag)
        elif tensor.ndim == 1:
            operation = self.world.recv_into(tensor, srcRank, tag=tag)
        elif tensor.layout is torch.strided and tensor.is_contiguous():
            operation = self.world.recv_into(flat(tensor), srcRank, tag=tag)
        else:
            operation = self.receiver.receive(tensor, srcRank, tag)
        if self._coalesced is not None:
            self._coalesced.append(operation)
        work = Transfer(operation, tensors, self._timeout)
        work.source = srcRank
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Transfer:
        return self.recv(tensors, None, tag)

    # Collectives.

    def _limit(self, opts: Any) -> float:
        given = getattr(opts, "timeout", opts)
        seconds = given.total_seconds() if isinstance(given, timedelta) else 0.0
        return seconds if seconds > 0 else self._timeout

    def _work(self, results: Sequence[Tensor], *operations: Operation) -> Work:
        if self._coalesced is not None:
            self._coalesced.extend(operations)
        operation = operations[0] if len(operations) == 1 else Batch(operations)
        return Work(operation, list(results), self._timeout)

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device_type: torch.device) -> Work:
        operations, self._coalesced = self._coalesced or [], None
        return Transfer(Batch(operations), [], self._timeout)

    def barrier(self, opts: Any = None) -> Work:
        return self._work([], self.world.barrier(timeout=self._limit(opts)))

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root = _only(tensors, "broadcast"), _root(opts)
        return self._work([tensor], self.world.broadcast(tensor, root, timeout=self._limit(opts)))

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors, "all_reduce")
        operation = self.world.all_reduce(tensor, _operator(opts), timeout=self._limit(opts))
        if getattr(opts, "asyncOp", True) and self._coalesced is None and is_lone_scalar(tensor):
            return ScalarWork(operation, tensor, self._timeout, self._dropped_scalars)
        return self._work([tensor], operation)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op, limit = _operator(opts), self._limit(opts)
        parts = reduce_each_element_once(tensors)
        return self._work(tensors, *[self.world.all_reduce(t, op, timeout=limit) for t in parts])

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor = _only(tensors, "reduce")
        operator = _operator(op if isinstance(opts, int) else opts)
        work = self.world.reduce(tensor, _root(opts), operator, timeout=self._limit(opts))
        return self._work([tensor], work)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, tensor = _only_list(outputs, "gather"), _only(inputs, "gather")
        work = self.world.gather(tensor, outputs, _root(opts), timeout=self._limit(opts))
        return self._work(outputs, work)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = _root(opts)
        outputs = _shares(output, "gather_tensor", self.size()) if root == self.rank() else []
        work = self.world.gather(input, outputs, root, timeout=self._limit(opts))
        return self._work([output], work)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        inputs, tensor = _only_list(inputs, "scatter"), _only(outputs, "scatter")
        work = self.world.scatter(inputs, tensor, _root(opts), timeout=self._limit(opts))
        return self._work([tensor], work)

    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, opts: Any) -> Operation:
        if len({output.numel() for output in outputs}) > 1:  # NCCL's backend allows that.
            return self.world.all_to_all([tensor] * self.size(), outputs, timeout=self._limit(opts))
        return self.world.all_gather(tensor, outputs, timeout=self._limit(opts))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = _only_list(outputs, "all_gather")
        return self._work(outputs, self._all_gather(outputs, _only(inputs, "all_gather"), opts))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        if len(outputs) != self.size() or any(len(row) != len(inputs) for row in outputs):
            raise ValueError(f"output_tensor_lists must be {self.size()} lists of {len(inputs)}")
        columns = list(zip(*outputs, strict=True))
        pairs = list(zip(columns, protect_inputs(inputs, columns), strict=True))
        works = [self._all_gather(*pair, opts) for pair in pairs]
        return self._work([tensor for row in outputs for tensor in row], *works)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        shares = [_shares(output, "output_tensor", self.size()) for output in outputs]
        inputs = protect_inputs(inputs, [[output] for output in outputs])
        pairs = list(zip(shares, inputs, strict=True))
        return self._work(outputs, *[self._all_gather(*pair, opts) for pair in pairs])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        inputs, tensor = _only_list(inputs, "reduce_scatter"), _only(outputs, "reduce_scatter")
        work = self.world.reduce_scatter(inputs, tensor, _operator(opts), timeout=self._limit(opts))
        return self._work([tensor], work)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        op, limit = _operator(opts), self._limit(opts)
        inputs = protect_inputs(inputs, [[output] for output in outputs])
        shares = [_shares(tensor, "input", self.size()) for tensor in inputs]
        pairs = list(zip(shares, outputs, strict=True))
        works = [self.world.reduce_scatter(*pair, op, timeout=limit) for pair in pairs]
        return self._work(outputs, *works)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        work = self.world.all_to_all(inputs, outputs, timeout=self._limit(opts))
        return self._work(outputs, work)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] = (),
        input_split_sizes: Sequence[int] = (),
        opts: Any = None,
    ) -> Work:
        outputs = _shares(output, "output", self.size(), output_split_sizes)
        inputs = _shares(input, "input", self.size(), input_split_sizes)
        work = self.world.all_to_all(inputs, outputs, timeout=self._limit(opts))
        return self._work([output], work)

    # The names that these had before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("monitored_barrier; its barrier already names a rank that is lost")

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("split_group; use new_group")

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("merge_remote_group")

    def _register_on_completion_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("_register_on_completion_hook")
