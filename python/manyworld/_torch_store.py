"""What the backend keeps in torch's store: where hosts are, and which life of a job this is."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import socket
import struct
import time
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import FileStore, PrefixStore, TCPStore
from torch.distributed import DistError

from ._core import World, _StoreRejoiner
from .errors import PeerError

_TLS_VARIABLES = [f"TORCH_TCPSTORE_TLS_{name}" for name in ("CERT", "PSK", "PSK_FILE")]
# As in torch/csrc/distributed/c10d/store/: a client's greeting, a ping, and the answer that a store
# with TLS gives in place of the ping's number.
_GREETING_AND_PING = struct.pack("=BIBI", 0, 0x3C85F7CE, 13, 0)
_TLS_REQUIRED = struct.pack("=I", 0x7F4C5352)
_PING_SECONDS = 10
_CONNECT_ATTEMPT = timedelta(seconds=2)


def has_tls_variables() -> bool:
    return any(os.environ.get(name) for name in _TLS_VARIABLES)


def _uses_tls(store: TCPStore) -> bool:
    """A store that was given its keys as arguments does not say so, but its server does."""
    if "tls_psk" not in (TCPStore.__init__.__doc__ or ""):
        return False
    if has_tls_variables():
        return True
    try:
        with socket.create_connection((store.host, store.port), _PING_SECONDS) as connection:
            connection.sendall(_GREETING_AND_PING)
            return connection.recv(len(_TLS_REQUIRED)) == _TLS_REQUIRED
    except OSError:
        return False  # Rank 0 is replacing it.


def open_store_for(world: World, host: str, timeout: timedelta) -> TCPStore:
    """For rank 0. It tells the other ranks where the store is, and waits for none of them."""
    store = TCPStore(host, 0, None, True, timeout, wait_for_workers=False)
    for rank in range(1, world.size):
        if (peer := world.peer(rank)) is not None:
            peer.send([], metadata=f"{host} {store.port}").detach()
    return store


def connect_to_store_of(world: World, timeout: timedelta) -> TCPStore | None:
    """For the other ranks. None if rank 0 is lost."""
    if (server := world.peer(0)) is None:
        return None
    try:
        host, port = server.recv(timeout=timeout).wait().metadata.decode().split()
    except PeerError:
        return None
    deadline = time.monotonic() + timeout.total_seconds()
    while server.connected:  # torch would keep dialling a dead one until the timeout.
        try:
            store = TCPStore(host, int(port), timeout=min(timeout, _CONNECT_ATTEMPT))
        except DistError:
            if time.monotonic() > deadline:
                raise
        else:
            store.set_timeout(timeout)
            return store
    return None


class JobFlags:
    """Flags that all ranks of one job see. `store` is that of the job's first group."""

    def __init__(self, store: Any) -> None:
        root: Any = store
        while isinstance(root, PrefixStore):
            root = root.underlying_store
        self.root = root
        #: The library's own client of a TCPStore has no TLS.
        self.encrypted = isinstance(root, TCPStore) and _uses_tls(root)
        self._prefix = "manyworld"
        self._marked: list[str] = []
        self._rejoiner: _StoreRejoiner | None = None
        self._arrival = f"manyworld/arrived/{secrets.token_hex(8)}"
        with contextlib.suppress(DistError):  # See `marked`.
            store.add(self._arrival, 1)
            if store is not root and not root.check([f"default_pg/{self._arrival}"]):
                # The store has a prefix of its own, so other jobs may share what is beneath.
                job = store.compare_set("manyworld/job", "", secrets.token_hex(8))
                self._prefix += f"-{job.decode()}"

    @property
    def name(self) -> str:
        return self._prefix

    @property
    def lookup(self) -> str | None:
        """Where the library publishes and finds hosts, if it knows this kind of store."""
        if isinstance(self.root, FileStore):
            return f"file://{os.path.abspath(self.root.path)}.manyworld"  # type: ignore[attr-defined]
        if isinstance(self.root, TCPStore) and not self.encrypted:
            host = f"[{self.root.host}]" if ":" in self.root.host else self.root.host
            return f"store://{host}:{self.root.port}/manyworld"
        return None

    @property
    def on_loopback(self) -> bool:
        """Whether the store was given as loopback. Not by a host name, whatever that means here."""
        if not isinstance(self.root, TCPStore):
            return False
        try:
            return ipaddress.ip_address(self.root.host).is_loopback
        except ValueError:
            return self.root.host.lower() == "localhost"

    @property
    def dies_with_rank_0(self) -> bool:
        in_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return isinstance(self.root, TCPStore) and not in_agent

    def mark(self, flag: str) -> None:
        key = f"{self._prefix}/{flag}"
        self._marked.append(key)
        if self._rejoiner is not None:
            self._rejoiner.add_flag(key)
        with contextlib.suppress(DistError):
            self.root.add(key, 1)

    def marked(self, flag: str) -> bool:
        # A rank that initialises again can reach the store that rank 0 is about to replace.
        with contextlib.suppress(DistError):
            return bool(self.root.add(f"{self._prefix}/{flag}", 0))
        return False

    def outlive_rank_0(self) -> None:
        """From now on, reports to each TCPStore that takes the place of this one."""
        if self.dies_with_rank_0 and not self.encrypted:
            arrival = f"default_pg/{self._arrival}"
            self._rejoiner = _StoreRejoiner(self.root.host, self.root.port, arrival, self._marked)

    def close(self) -> None:
        if self._rejoiner is not None:
            self._rejoiner.stop()
            self._rejoiner = None  # It holds a descriptor.
        self.root = None  # On rank 0 it holds the port.
