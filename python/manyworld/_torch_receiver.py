"""Receives from any source with a tag, in order with the receives that name their source.

The oldest such receive of a tag keeps a probe, a plain `recv`, posted with every rank. Later
receives of that tag wait behind it, since it could match whatever they could. If several probes
match, the unused ones are kept for the next receives, so no message is lost or overtaken.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from . import _core
from ._torch_overlap import overlaps_itself
from ._torch_work import Batch, Operation
from .errors import CancelledError, Error, MismatchError, PeerError, PeerLeftError


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Messages travel in one dimension, since torch's backends compare only their sizes."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor  # To be refused with the reason.
    return tensor.reshape(-1)


class Destination:
    """A tensor to be written later, on any thread, after what its stream holds now."""

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise ValueError(f"tensor must be dense, and has the layout {tensor.layout}")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"tensor must be on cpu or cuda, and is on {tensor.device}")
        if overlaps_itself(tensor):
            raise ValueError("tensor cannot be written, since its elements overlap")
        self.tensor = tensor
        self.stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def fill(self, values: torch.Tensor) -> None:
        on_stream = torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()
        # Only in this mode can both a parameter and an inference tensor be written.
        with torch.inference_mode(), on_stream:
            self.tensor.copy_(values.reshape(self.tensor.shape))
        if self.stream:
            self.stream.synchronize()

    def receive(self, world: _core.World, source: int, tag: int) -> Operation:
        tensor = self.tensor
        if tensor.is_contiguous():
            return world.recv_into(tensor.view(-1), source, tag=tag, stream=self.stream)
        packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        return Batch([world.recv_into(packed, source, tag=tag)], partial(self.fill, packed))


class Request:
    """A receive that waits in line. Its result is the sender's rank. Dropping it withdraws it."""

    def __init__(
        self, receiver: Receiver, destination: Destination, source: int | None, tag: int
    ) -> None:
        self.destination, self.source, self.tag = destination, source, tag
        self.outcome: concurrent.futures.Future[int] = concurrent.futures.Future()
        #: The receive by rank that it became at the head of the line.
        self.posted: Operation | None = None
        self._receiver = receiver

    def wait(self) -> int:
        return self.outcome.result()

    def wait_for(self, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            self.outcome.exception(min(timeout, threading.TIMEOUT_MAX))
        return self.done()

    def done(self) -> bool:
        return self.outcome.done()

    def cancel(self) -> None:
        self._receiver.cancel(self)

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.outcome.add_done_callback(lambda _: callback(self))
        self._receiver.keep(self)

    def complete(self, deliver: Callable[[], object], source: int) -> None:
        try:
            deliver()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(source)


@dataclass
class _Line:
    waiting: deque[weakref.ref[Request]] = field(default_factory=deque)
    probes: dict[int, _core.Work[_core.Message]] = field(default_factory=dict)


#: What ends a request. It can run the program's callbacks, so it runs outside the lock.
_Ending = Callable[[], object]


def _error_of(probe: _core.Work[_core.Message]) -> Error | None:
    try:
        probe.wait()
    except Error as error:
        return error
    return None


class Receiver:
    """One per group."""

    def __init__(self, world: _core.World) -> None:
        #: A tag that has no line here can be received straight from the world.
        self.lines: dict[int, _Line] = {}
        self._world = world
        self._lock = threading.Lock()
        self._turns = deque(rank for rank in range(world.size) if rank != world.rank)
        #: By rank, the last ended session that receives from any source have got past.
        self._passed: dict[int, _core.Peer | None] = {}
        self._kept: set[Request] = set()

    def receive(self, tensor: torch.Tensor, source: int | None, tag: int) -> Operation:
        destination = Destination(tensor)
        if source is not None and (tag not in self.lines or source not in self._turns):
            return destination.receive(self._world, source, tag)
        if not self._turns:
            raise ValueError("a group of one has no rank to receive from")
        if not 0 <= tag < 2**64:
            raise ValueError(f"tag must be an integer from 0 to 2**64 - 1, not {tag!r}")
        request = Request(self, destination, source, tag)
        with self._lock:
            self.lines.setdefault(tag, _Line()).waiting.append(weakref.ref(request))
        self._advance(tag)
        return request

    def cancel(self, request: Request) -> None:
        with self._lock:
            line = self.lines.get(request.tag)
            in_line = line is not None and weakref.ref(request) in line.waiting
            if line is not None and in_line:
                line.waiting.remove(weakref.ref(request))
        if in_line:
            error = CancelledError(f"no message with tag {request.tag} came", self._world.name)
            request.outcome.set_exception(error)
            self._advance(request.tag)
        elif request.posted is not None:
            request.posted.cancel()

    def keep(self, request: Request) -> None:
        self._kept.add(request)
        request.outcome.add_done_callback(lambda _: self._kept.discard(request))

    def forget_messages(self) -> None:
        """Drops what probes have taken. No receive may be waiting in line."""
        with self._lock:
            probes = [probe for line in self.lines.values() for probe in line.probes.values()]
            self.lines.clear()
        for probe in probes:
            probe.cancel()
            _error_of(probe)

    def on_peer_joined(self) -> None:
        for tag in list(self.lines):
            self._advance(tag)

    def _advance(self, tag: int) -> None:
        endings: list[_Ending] = []
        with self._lock:
            line = self.lines.get(tag)
            if line is None:
                return
            while line.waiting:
                request = line.waiting[0]()
                if request is not None:
                    ending = self._serve(request, line)
                    if ending is None:
                        break
                    endings.append(ending)
                line.waiting.popleft()
                self._recall_probes(line)
            if not line.waiting:
                self._recall_probes(line)
                if not line.probes:
                    del self.lines[tag]
        for ending in endings:
            ending()

    def _recall_probes(self, line: _Line) -> None:
        for rank, probe in list(line.probes.items()):
            probe.cancel()
            if probe.done() and isinstance(_error_of(probe), CancelledError):
                del line.probes[rank]

    def _serve(self, request: Request, line: _Line) -> _Ending | None:
        """None if the request has to stay at the head of the line."""
        source = request.source
        if source is None:
            return self._serve_any(request, line)
        if source in line.probes:
            line.probes[source].cancel()
            if not line.probes[source].done():
                return None
            if not isinstance(_error_of(line.probes[source]), CancelledError):
                return self._take(request, line, source)
            del line.probes[source]
        try:
            posted = request.posted = request.destination.receive(self._world, source, request.tag)
        except Exception as error:
            return partial(request.outcome.set_exception, error)
        return partial(posted.add_done_callback, lambda _: request.complete(posted.wait, source))

    def _serve_any(self, request: Request, line: _Line) -> _Ending | None:
        absences: list[Error] = []
        for rank in list(self._turns):
            absence = self._probe(line, rank, request.tag)
            if absence is not None:
                absences.append(absence)
            elif line.probes[rank].done():
                error = _error_of(line.probes[rank])
                if isinstance(error, PeerError) and self._is_old_news(rank, error):
                    return self._serve_any(request, line)  # It ended just now.
                self._turns.rotate(-self._turns.index(rank) - 1)
                return self._take(request, line, rank)
        if len(absences) == len(self._turns):
            return partial(request.outcome.set_exception, absences[0])
        return None

    def _probe(self, line: _Line, rank: int, tag: int) -> Error | None:
        """Leaves a probe with `rank`, unless that is known to be away. Then it returns why."""
        while True:
            fresh = rank not in line.probes
            if fresh:
                line.probes[rank] = self._world.recv(rank, tag=tag)
            probe = line.probes[rank]
            if not probe.done():
                if fresh:
                    probe.add_done_callback(lambda _: self._advance(tag))
                return None
            error = _error_of(probe)
            if not isinstance(error, PeerError) or not self._is_old_news(rank, error):
                return None
            del line.probes[rank]
            if self._world.peer(rank) is None:
                return error

    def _is_old_news(self, rank: int, error: PeerError) -> bool:
        """True for a loss that has been raised already, and for a rank that said goodbye."""
        return isinstance(error, PeerLeftError) or (
            rank in self._passed and self._passed[rank] == error.peer
        )

    def _take(self, request: Request, line: _Line, rank: int) -> _Ending:
        probe = line.probes[rank]
        if (error := _error_of(probe)) is not None:
            del line.probes[rank]
            if isinstance(error, PeerError) and request.source is None:
                self._passed[rank] = error.peer
            return partial(request.outcome.set_exception, error)
        values, wanted = probe.wait().tensor.torch(), request.destination.tensor
        if (values.dtype, values.numel()) != (wanted.dtype, wanted.numel()):
            cause = (
                f"rank {rank} sent {values.numel()} of {values.dtype}, and the tensor holds "
                f"{wanted.numel()} of {wanted.dtype}; the message stays queued"
            )
            mismatch = MismatchError(cause, self._world.name, rank)
            return partial(request.outcome.set_exception, mismatch)
        del line.probes[rank]
        return partial(request.complete, partial(request.destination.fill, values), rank)
