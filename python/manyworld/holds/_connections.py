"""A consumer's worlds: one for each producer that is alive, or that something waits for."""

from __future__ import annotations

from dataclasses import dataclass

from .._core import Peer, Work, World
from .._manager import WorldManager
from .._types import WorldOptions
from . import _wire
from ._common import error_of


@dataclass
class Connection:
    address: str
    world: World
    #: The pulls and declines that need it.
    users: int = 0

    def peer(self) -> Peer | None:
        peer = self.world.peer(0)
        return peer if peer is not None and peer.connected else None

    def wait(self, timeout: float) -> Work[None]:
        return self.world.wait_connected(0, timeout=timeout)


class Connections:
    """The consumer's lock guards it."""

    def __init__(self, manager: WorldManager, options: WorldOptions) -> None:
        self._manager, self._options = manager, options
        self._by_address: dict[str, Connection] = {}
        # A world of one checks the options now, and shows the timeout that they come to.
        with manager.join("options", 0, 1, **options) as world:
            self.watchdog_seconds = world.status().timeout

    def use(self, address: str) -> Connection:
        """`let_go` must follow."""
        connection = self._by_address.get(address)
        if connection is None:
            name = _wire.WORLD_PREFIX + _wire.new_key()
            world = self._manager.join(name, 1, 2, address, **self._options)
            connection = self._by_address[address] = Connection(address, world)
        connection.users += 1
        return connection

    def let_go(self, connection: Connection) -> None:
        connection.users -= 1
        self._leave_if_dead(connection)

    def leave_dead(self) -> None:
        for connection in list(self._by_address.values()):
            self._leave_if_dead(connection)

    def _leave_if_dead(self, connection: Connection) -> None:
        """Its world would otherwise dial for ever."""
        if connection.users == 0 and connection.peer() is None:
            del self._by_address[connection.address]
            connection.world.leave(timeout=0).add_done_callback(error_of)
