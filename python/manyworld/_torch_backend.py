"""Backend: torch.distributed's calls, on one world."""

# torch declares the short forms of its calls here too, but calls only these.
# mypy: disable-error-code="override"

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from operator import index
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from . import _torch_compound as compound
from . import _torch_resizing as resizing
from ._core import Peer, World
from ._torch_description import Description
from ._torch_features import PYTHON_BACKENDS, WHOLE_WORKS, is_profiling, untraced
from ._torch_overlap import protect_inputs, reduce_each_element_once
from ._torch_profiling import Profiled
from ._torch_receiver import Receiver, flat
from ._torch_regrouping import DISCARD_TAG, Regrouping
from ._torch_work import (
    Batch,
    Operation,
    ScalarWork,
    Transfer,
    Work,
    is_lone_scalar,
    torch_error,
)
from ._types import TORCH_OPERATORS, ReduceOp, Seconds
from .errors import ClosedError, Error, ForkedError, PeerLostError

if TYPE_CHECKING:
    from ._torch_job import Job

if TYPE_CHECKING or PYTHON_BACKENDS:
    from torch._C._distributed_c10d import Backend as _Base
else:

    class _Base:
        def __init__(self, rank: int, size: int) -> None:
            pass


_BY_TYPE = {getattr(dist.ReduceOp, name): ours for name, ours in TORCH_OPERATORS.items()}
#: DDP needs one for each model, from its forward pass until its backward pass.
_MAX_DROPPED_SCALARS = 1024


@dataclass(frozen=True)
class CallOptions:
    """The fields of torch's many classes of options that are read here."""

    rootRank: int = 0
    rootTensor: int = 0
    reduceOp: Any = dist.ReduceOp.SUM
    timeout: timedelta | None = None
    asyncOp: bool = True


_DEFAULTS = CallOptions()


def unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"the backend manyworld does not support {what}")


def _operator(opts: CallOptions) -> ReduceOp:
    kind = getattr(opts.reduceOp, "op", opts.reduceOp)
    return _BY_TYPE.get(kind) or unsupported(f"ReduceOp.{kind.name}")


def _only(tensors: Sequence[Tensor], call: str) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"{call} takes one tensor on each rank, not {len(tensors)}")
    return tensors[0]


def _only_list(lists: Sequence[list[Tensor]], call: str) -> list[Tensor]:
    """A rank that is not the root may give none."""
    if len(lists) > 1:
        raise ValueError(f"{call} takes one list of tensors on each rank, not {len(lists)}")
    return lists[0] if lists else []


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


@untraced
class Backend(_Base):
    """torch calls these methods by name, from Python and from C++."""

    supports_coalescing = supports_time_estimate = False
    supports_splitting = WHOLE_WORKS
    supports_shrinking = PYTHON_BACKENDS
    #: Set by a group that takes its rank and size from the world, since a Backend's are fixed.
    renumbers = False

    def __init__(
        self, job: Job, world: World, description: Description, options: dict[str, Any]
    ) -> None:
        super().__init__(world.rank, world.size)
        self.description = description
        #: Those that `world` was joined with.
        self.world_options = options
        #: The size that a majority is counted from, also after a shrink.
        self.original_size = world.size
        self.used_uuids: set[int] = set()
        self.job = job
        self._collectives = 0
        self._discards = 0
        self._coalesced: list[Operation] | None = None
        self._dropped_scalars: deque[ScalarWork] = deque(maxlen=_MAX_DROPPED_SCALARS)
        device = options.get("device")
        #: The GPUs that there is no need to warn about.
        self._known_gpus = set() if device is None else {torch.device(device)}
        self.set_timeout(description.timeout)
        self.move_to(world)

    def move_to(self, world: World) -> None:
        self.world = world
        self.receiver = Receiver(world)
        self._lines = self.receiver.lines
        self.regrouping = Regrouping(world)

    def getBackendName(self) -> str:
        return "manyworld"

    @property
    def supports_reconfigure(self) -> bool:
        return self.renumbers

    @property
    def options(self) -> Any:
        return _Base.Options("manyworld", timedelta(seconds=self.timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = (timeout or timedelta(days=3650)).total_seconds()

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    # The life of the group.

    def shutdown(self) -> None:
        try:
            if isinstance(self.world, World):
                self.world.leave().wait()
        except (ClosedError, ForkedError):
            pass
        except Error as error:
            # To raise would stop torch from destroying the other groups, and so from starting anew.
            self.job.logger.error("destroy_process_group: %s", error)
        finally:
            self._release()

    def abort(self) -> None:
        resizing.leave_at_once(self.world)
        self._release()

    def _release(self) -> None:
        self._dropped_scalars.clear()
        self.job.forget(self)

    def regroup(self, timeout: Seconds | None) -> None:
        try:
            self.regrouping.regroup(self.timeout if timeout is None else timeout)
        except Error as error:
            raise torch_error(error) from error

    def discard_messages(self) -> None:
        # To keep a list of the transfers would add a tenth to the latency of every message.
        for holder in gc.get_referrers(self.regrouping):
            if isinstance(holder, Transfer):
                holder.operation.cancel()
        self.receiver.forget_messages()
        world = self.world
        peers = {rank: world.peer(rank) for rank in range(world.size) if rank != world.rank}
        # The marks are numbered, since a call that a loss broke off has left some unread.
        mark = torch.tensor([self._discards + 1], device="cpu")
        self.allreduce([mark], CallOptions(reduceOp=dist.ReduceOp.MAX)).wait()
        self._discards = int(mark)
        for rank in peers:
            world.send([mark], rank, tag=DISCARD_TAG).detach()
        for rank, peer in peers.items():
            self._discard_up_to_mark(rank, peer)

    def _discard_up_to_mark(self, rank: int, peer: Peer | None) -> None:
        while True:
            receive = self.world.recv(rank, tag=None)
            try:
                Transfer(receive, [], self.timeout, self.regrouping).wait()
            except dist.DistBackendError as error:
                if isinstance(error.__cause__, PeerLostError) and peer and peer.connected:
                    continue  # The late report of a loss that is healed.
                raise
            message = receive.wait()
            self.regrouping.overhear(rank, message.tag)
            if message.tag == DISCARD_TAG and from_dlpack(message.tensors[0]) == self._discards:
                return

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> Backend:
        return resizing.shrink(self, ranks_to_exclude, opts_override)

    def _set_group_uid(self, name: str) -> None:
        super()._set_group_uid(name)  # type: ignore[misc, unused-ignore]
        resizing.mend_shrunk_group(self)

    def get_reconfigure_handle(self) -> str:
        return resizing.handle_of(self)

    def reconfigure(self, opts: Any) -> Work:
        return resizing.reconfigure(self, opts)

    def split(self, store: Any, ranks: list[int], opts: Any) -> Backend | None:
        return self.job.split(self, ranks, opts._timeout) if self.world.rank in ranks else None

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls it on the ranks that a new group leaves out. They have nothing to do."""

    # Messages. A flat tensor takes the shortest path, where each further call would show.

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Transfer:
        tensor = tensors[0] if len(tensors) == 1 else _only(tensors, "send")
        if not tensor.is_cpu:
            if tensor.is_meta:
                return self.nothing()
            self._warn_if_staged(tensor.device)
        operation: Operation
        operation = self.world.send(tensor if tensor.ndim == 1 else flat(tensor), dstRank, tag=tag)
        if is_profiling():
            operation = Profiled(operation, "send", tensors)
        if self._coalesced is not None:
            self._coalesced.append(operation)
        return Transfer(operation, tensors, self.timeout, self.regrouping)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Transfer:
        tensor = tensors[0] if len(tensors) == 1 else _only(tensors, "recv")
        if not tensor.is_cpu:
            if tensor.is_meta:
                return self.nothing()
            self._warn_if_staged(tensor.device)
        source = None if srcRank is None else index(srcRank)
        operation: Operation
        if source is None or (self._lines and index(tag) in self._lines):
            operation = self.receiver.receive(tensor, source, index(tag))
        elif tensor.ndim == 1:
            operation = self.world.recv_into(tensor, source, tag=tag)
        elif tensor.layout is torch.strided and tensor.is_contiguous():
            operation = self.world.recv_into(flat(tensor), source, tag=tag)
        else:
            operation = self.receiver.receive(tensor, source, index(tag))
        if is_profiling():
            operation = Profiled(operation, "recvAnySource" if source is None else "recv", tensors)
        if self._coalesced is not None:
            self._coalesced.append(operation)
        return Transfer(operation, tensors, self.timeout, self.regrouping, source)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Transfer:
        return self.recv(tensors, None, tag)

    def _warn_if_staged(self, device: torch.device) -> None:
        if device.type == "cuda" and device not in self._known_gpus:
            self._known_gpus.add(device)
            self.job.logger.warning(
                "tensors on %s are staged through host memory, since the group was made for %s; "
                "give init_process_group a device_id, or call torch.cuda.set_device before it",
                device,
                self.world_options.get("device") or "the CPU",
            )

    # Collectives.

    def _limit(self, opts: CallOptions) -> float:
        seconds = opts.timeout.total_seconds() if opts.timeout else 0.0
        return seconds if seconds > 0 else self.timeout

    def _work(
        self, call: str, inputs: Sequence[Tensor], results: Sequence[Tensor], *parts: Operation
    ) -> Work:
        self._collectives += 1
        self.regrouping.had_epoch = True
        if results and results[0].is_cuda:
            self._warn_if_staged(results[0].device)
        operation = parts[0] if len(parts) == 1 else Batch(parts)
        if is_profiling():
            operation = Profiled(operation, call, inputs)
        if self._coalesced is not None:
            self._coalesced.append(operation)
        elif not WHOLE_WORKS and call == "all_reduce" and is_lone_scalar(results):
            return ScalarWork(operation, results[0], self._dropped_scalars)
        return Work(operation, list(results))

    def nothing(self) -> Transfer:
        """For meta tensors, which have no data."""
        return Transfer(Batch([]), [], self.timeout, self.regrouping)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        operations, self._coalesced = self._coalesced or [], None
        return Transfer(Batch(operations), [], self.timeout, self.regrouping)

    def barrier(self, opts: CallOptions = _DEFAULTS) -> Work:
        return self._work("barrier", [], [], self.world.barrier(timeout=self._limit(opts)))

    def monitored_barrier(
        self, opts: CallOptions = _DEFAULTS, wait_all_ranks: bool = False
    ) -> None:
        """A barrier that fails already names all the ranks that are late, on every rank."""
        limit = 0.0 if opts.timeout == timedelta() else self._limit(opts)
        self._work("barrier", [], [], self.world.barrier(timeout=limit)).wait()

    def broadcast(self, tensors: list[Tensor], opts: CallOptions = _DEFAULTS) -> Work:
        world, root, limit = self.world, opts.rootRank, self._limit(opts)
        operation: Operation
        if len(tensors) == 1:
            operation = world.broadcast(tensors[0], root, timeout=limit)
        else:
            operation = compound.broadcast_several(world, tensors, root, opts.rootTensor, limit)
        return self._work("broadcast", tensors, tensors, operation)

    def allreduce(self, tensors: list[Tensor], opts: CallOptions = _DEFAULTS) -> Work:
        world, op, limit = self.world, _operator(opts), self._limit(opts)
        if tensors and tensors[0].is_sparse:
            operation = compound.all_reduce_sparse(world, tensors, op, limit)
        elif len(tensors) == 1:
            operation = world.all_reduce(tensors[0], op, timeout=limit)
        else:
            operation = compound.all_reduce_several(world, tensors, op, limit)
        return self._work("all_reduce", tensors, tensors, operation)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: CallOptions = _DEFAULTS) -> Work:
        op, limit = _operator(opts), self._limit(opts)
        parts = reduce_each_element_once(tensors)
        operations = [self.world.all_reduce(part, op, timeout=limit) for part in parts]
        return self._work("all_reduce", tensors, tensors, *operations)

    def reduce(self, tensors: list[Tensor], opts: CallOptions = _DEFAULTS) -> Work:
        tensor, op = _only(tensors, "reduce"), _operator(opts)
        operation = self.world.reduce(tensor, opts.rootRank, op, timeout=self._limit(opts))
        return self._work("reduce", tensors, tensors, operation)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        shares, tensor = _only_list(outputs, "gather"), _only(inputs, "gather")
        operation = self.world.gather(tensor, shares, opts.rootRank, timeout=self._limit(opts))
        return self._work("gather", inputs, shares, operation)

    def gather_single(self, output: Tensor, input: Tensor, opts: CallOptions = _DEFAULTS) -> Work:
        world, root = self.world, opts.rootRank
        shares = _shares(output, "gather_tensor", world.size) if root == world.rank else []
        operation = world.gather(input, shares, root, timeout=self._limit(opts))
        return self._work("gather", [input], [output], operation)

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: CallOptions = _DEFAULTS
    ) -> Work:
        shares, tensor = _only_list(inputs, "scatter"), _only(outputs, "scatter")
        operation = self.world.scatter(shares, tensor, opts.rootRank, timeout=self._limit(opts))
        return self._work("scatter", shares, outputs, operation)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        world, limit = self.world, self._limit(opts)
        if len(inputs) == len(outputs) == 1:
            operation = compound.all_gather(world, outputs[0], inputs[0], limit)
        else:
            operation = compound.all_gather_several(world, outputs, inputs, limit)
        return self._work(
            "all_gather", inputs, [tensor for row in outputs for tensor in row], operation
        )

    def _all_gather_each(
        self, outputs: Sequence[Sequence[Tensor]], inputs: list[Tensor], opts: CallOptions
    ) -> list[Operation]:
        pairs = list(zip(outputs, inputs, strict=True))
        return [compound.all_gather(self.world, *pair, self._limit(opts)) for pair in pairs]

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        size = self.world.size
        if len(outputs) != size or any(len(row) != len(inputs) for row in outputs):
            raise ValueError(f"output_tensor_lists must be {size} lists of {len(inputs)}")
        columns = list(zip(*outputs, strict=True))
        operations = self._all_gather_each(columns, protect_inputs(inputs, columns), opts)
        return self._work(
            "all_gather", inputs, [tensor for row in outputs for tensor in row], *operations
        )

    def all_gather_single(
        self, output: Tensor, input: Tensor, opts: CallOptions = _DEFAULTS
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        shares = [_shares(output, "output_tensor", self.world.size) for output in outputs]
        inputs = protect_inputs(inputs, [[output] for output in outputs])
        return self._work(
            "all_gather", inputs, outputs, *self._all_gather_each(shares, inputs, opts)
        )

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: CallOptions = _DEFAULTS
    ) -> Work:
        if len(outputs) != len(inputs):
            raise ValueError(f"reduce_scatter needs {len(outputs)} lists of inputs, one an output")
        op, limit = _operator(opts), self._limit(opts)
        pairs = zip(outputs, inputs, strict=True)
        operations = [compound.reduce_scatter(self.world, *pair, op, limit) for pair in pairs]
        return self._work("reduce_scatter", outputs, outputs, *operations)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: CallOptions = _DEFAULTS
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        op, limit = _operator(opts), self._limit(opts)
        inputs = protect_inputs(inputs, [[output] for output in outputs])
        shares = [_shares(tensor, "input", self.world.size) for tensor in inputs]
        pairs = list(zip(shares, outputs, strict=True))
        operations = [self.world.reduce_scatter(*pair, op, timeout=limit) for pair in pairs]
        return self._work("reduce_scatter", inputs, outputs, *operations)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: CallOptions = _DEFAULTS
    ) -> Work:
        operation = self.world.all_to_all(inputs, outputs, timeout=self._limit(opts))
        return self._work("all_to_all", inputs, outputs, operation)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] = (),
        input_split_sizes: Sequence[int] = (),
        opts: CallOptions = _DEFAULTS,
    ) -> Work:
        outputs = _shares(output, "output", self.world.size, output_split_sizes)
        inputs = _shares(input, "input", self.world.size, input_split_sizes)
        operation = self.world.all_to_all(inputs, outputs, timeout=self._limit(opts))
        return self._work("all_to_all", [input], [output], operation)
