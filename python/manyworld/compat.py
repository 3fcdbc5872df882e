"""pymultiworld's API on Manyworld: `from manyworld.compat import WorldManager`.

Unlike Manyworld's own worlds, these do not heal: once a member is lost, a world stays broken until
every member initializes it again.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import manyworld as mw

from ._types import TORCH_OPERATORS

__all__ = ["DEFAULT_WORLD_NAME", "BrokenWorldException", "WorldCommunicator", "WorldManager"]

DEFAULT_WORLD_NAME = ""

_BREAKING = (mw.PeerError, mw.ClosedError, mw.EvictedError, mw.ReplacedError, mw.IncompatibleError)
_UNMONITORED_TIMEOUT = 365 * 24 * 3600


class BrokenWorldException(Exception):
    """The world has lost a member or was removed."""

    def __init__(self, world_name: str, msg: str) -> None:
        super().__init__(world_name, msg)
        self.world_name = world_name

    def __str__(self) -> str:
        return "{} broken: {}".format(*self.args)


@dataclass(frozen=True)
class _Membership:
    world: mw.World
    #: Those of the members that it was initialized with.
    incarnations: frozenset[int]


def _named(world_name: str) -> str:
    """A world of Manyworld's needs a name."""
    return world_name or "default"


def _operator(op: Any) -> mw.ReduceOp:
    """From a torch.distributed.ReduceOp, which may wrap its enumerator, or from its name."""
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", "")
    if name.upper() not in TORCH_OPERATORS:
        raise ValueError(f"op must be one of ReduceOp.{', '.join(TORCH_OPERATORS)}, not {op!r}")
    return TORCH_OPERATORS[name.upper()]


def _is_dense(tensor: Any) -> bool:
    return str(getattr(tensor, "layout", "")) == "torch.strided" and not tensor.is_nested


def _flat(tensor: Any) -> Any:
    """torch matches a receive by size alone. What is no tensor passes, for the API to refuse."""
    return tensor.detach().reshape(-1) if _is_dense(tensor) else tensor


class WorldCommunicator:
    """The operations of all of a manager's worlds. Each may raise BrokenWorldException."""

    def __init__(self) -> None:
        # The library's threads only read these and pop from them, which is atomic.
        self._whole: dict[str, _Membership] = {}
        self._causes: dict[str, str] = {}

    def is_broken(self, world_name: str) -> bool:
        """Also true for an unknown world. What a member sent before it left can be read first."""
        if (member := self._whole.get(_named(world_name))) is None:
            return True
        away = [peer for peer in member.world.status().peers if not peer.connected]
        if not away or any(peer.queued_messages for peer in away):
            return False
        self._break(member.world, away[0].reason)
        return True

    async def send(self, tensor: Any, dst: int, world_name: str = DEFAULT_WORLD_NAME) -> None:
        await self._run(world_name, lambda world: world.send(_flat(tensor), dst))

    async def recv(self, tensor: Any, src: int, world_name: str = DEFAULT_WORLD_NAME) -> None:
        if not _is_dense(tensor) or tensor.is_contiguous():
            await self._run(world_name, lambda world: world.recv_into(_flat(tensor), src))
            return
        from ._torch_receiver import Destination  # It imports torch.

        destination, packed = Destination(tensor), tensor.new_empty(tensor.numel())
        await self._run(world_name, lambda world: world.recv_into(packed, src))
        destination.fill(packed)

    async def broadcast(self, tensor: Any, src: int, world_name: str = DEFAULT_WORLD_NAME) -> None:
        await self._run(world_name, lambda world: world.broadcast(tensor, src))

    async def all_reduce(
        self, tensor: Any, op: Any = "SUM", world_name: str = DEFAULT_WORLD_NAME
    ) -> None:
        await self._run(world_name, lambda world: world.all_reduce(tensor, _operator(op)))

    async def reduce(
        self, tensor: Any, dst: int, op: Any = "SUM", world_name: str = DEFAULT_WORLD_NAME
    ) -> None:
        await self._run(world_name, lambda world: world.reduce(tensor, dst, _operator(op)))

    async def all_gather(
        self, tensors: Sequence[Any], tensor: Any, world_name: str = DEFAULT_WORLD_NAME
    ) -> None:
        await self._run(world_name, lambda world: world.all_gather(tensor, tensors))

    async def gather(
        self,
        tensor: Any,
        gather_list: Sequence[Any] | None = None,
        dst: int = 0,
        world_name: str = DEFAULT_WORLD_NAME,
    ) -> None:
        await self._run(world_name, lambda world: world.gather(tensor, gather_list, dst))

    async def scatter(
        self,
        tensor: Any,
        scatter_list: Sequence[Any] | None = None,
        src: int = 0,
        world_name: str = DEFAULT_WORLD_NAME,
    ) -> None:
        await self._run(world_name, lambda world: world.scatter(scatter_list, tensor, src))

    async def _run(self, name: str, post: Callable[[mw.World], mw.Work[object]]) -> None:
        # pymultiworld's operations always let other tasks run, and its programs count on that.
        await asyncio.sleep(0)
        name = _named(name)
        if (member := self._whole.get(name)) is None:
            raise BrokenWorldException(name, self._causes.get(name, "it is not initialized"))
        try:
            await post(member.world)
        except _BREAKING as error:
            self._break(member.world, error.cause)
            raise BrokenWorldException(name, self._causes.get(name, error.cause)) from error

    def _add(self, world: mw.World) -> None:
        incarnations = frozenset(peer.incarnation for peer in world.status().peers)
        self._causes.pop(world.name, None)
        self._whole[world.name] = _Membership(world, incarnations)

    def _break(self, world: mw.World, cause: str) -> None:
        """Leaving fails what is pending, tells the other members, and keeps replacements out."""
        member = self._whole.get(world.name)
        if member is not None and member.world == world:
            self._causes.setdefault(world.name, cause)
            self._whole.pop(world.name, None)
            world.leave().detach()

    def _on_event(self, event: mw.Event) -> None:
        # A goodbye alone breaks nothing yet: the others may still be in their last operation.
        if (member := self._whole.get(event.world.name)) is None:
            return
        original = event.peer is not None and event.peer.incarnation in member.incarnations
        if event.error and (event.kind == "closed" or (event.kind == "peer_lost" and original)):
            self._break(event.world, event.error.cause)
        elif event.kind == "formed":
            now = {peer.incarnation for peer in event.world.status().peers}
            if now != member.incarnations:
                self._break(event.world, "a member was replaced")


class WorldManager:
    """Without `enable_monitor` a crash is still noticed, but a freeze is not."""

    def __init__(self, enable_monitor: bool = True) -> None:
        self._timeout = None if enable_monitor else _UNMONITORED_TIMEOUT
        self._communicator = WorldCommunicator()
        self._manager = mw.WorldManager(on_event=self._communicator._on_event)
        self._joining: set[str] = set()

    @property
    def communicator(self) -> WorldCommunicator:
        return self._communicator

    async def initialize_world(
        self,
        world_name: str,
        rank: int,
        world_size: int,
        backend: str = "gloo",
        addr: str = "127.0.0.1",
        port: int = -1,
        timeout: float = 30,
        device: Any = "cpu",
    ) -> None:
        """Returns once every member is there. Either backend gets Manyworld's fastest route."""
        world_name = _named(world_name)
        if backend not in ("gloo", "nccl"):
            raise ValueError(f"backend must be 'gloo' or 'nccl', not {backend!r}")
        if not 0 < port < 65536:
            raise ValueError(f"port must be from 1 to 65535, not {port}")
        if world_name in self._joining or not self._communicator.is_broken(world_name):
            raise ValueError(f"World {world_name} already exists.")
        self._joining.add(world_name)
        try:
            if old := self._manager.find(world_name):
                with contextlib.suppress(mw.Error):
                    await old.leave()
            host = f"[{addr}]" if ":" in addr and not addr.startswith("[") else addr
            world = self._manager.join(
                world_name,
                rank,
                world_size,
                f"{host}:{port}",
                timeout=self._timeout,
                device=device if backend == "nccl" else None,
            )
            try:
                await world.wait_ready(timeout=timeout)
                # Or a quick member could finish and leave before the others have met.
                await world.barrier(timeout=timeout)
            except BaseException:
                world.leave().detach()
                raise
            self._communicator._add(world)
        finally:
            self._joining.discard(world_name)

    def remove_world(self, world_name: str) -> None:
        """Leaves the world, which breaks it for the others. A broken one may be removed too."""
        world_name = _named(world_name)
        if member := self._communicator._whole.get(world_name):
            self._communicator._break(member.world, "it was removed")
        elif world_name not in self._communicator._causes:
            raise ValueError(f"World {world_name} does not exist.")

    def cleanup(self) -> None:
        """Leaves every world and returns, where pymultiworld would end the process."""
        for name in list(self._communicator._whole):
            self.remove_world(name)
        with contextlib.suppress(mw.TimeoutError):  # Each world's own leave logs what it cuts off.
            self._manager.close()
