"""What the backend keeps in torch's store: where hosts are, and which life of a job this is."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch._C._distributed_c10d import FileStore, PrefixStore, TCPStore
from torch.distributed import DistError

# From torch's TCPStore. Its own client logs every failed dial, and cannot be interrupted.
_VALIDATE, _MAGIC, _ADD = 0, 0x3C85F7CE, 4
_ARRIVALS = "init/"
_RETRY_SECONDS = 0.1


class JobFlags:
    """Flags that all ranks of one job see. `store` is that of the job's first group."""

    def __init__(self, store: Any) -> None:
        root: Any = store
        while isinstance(root, PrefixStore):
            root = root.underlying_store
        self.root = root
        self._prefix = "manyworld"
        self._marked: list[str] = []
        self._keeper: _Keeper | None = None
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
        if isinstance(self.root, TCPStore):
            host = f"[{self.root.host}]" if ":" in self.root.host else self.root.host
            return f"store://{host}:{self.root.port}/manyworld"
        return None

    def mark(self, flag: str) -> None:
        key = f"{self._prefix}/{flag}"
        self._marked.append(key)
        with contextlib.suppress(DistError):
            self.root.add(key, 1)

    def marked(self, flag: str) -> bool:
        # A rank that initialises again can reach the store that rank 0 is about to replace.
        with contextlib.suppress(DistError):
            return bool(self.root.add(f"{self._prefix}/{flag}", 0))
        return False

    def outlive_rank_0(self) -> None:
        """From now on, reports to each TCPStore that takes the place of this one."""
        in_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if isinstance(self.root, TCPStore) and not in_agent:
            address = (self.root.host, self.root.port)
            self._keeper = _Keeper(address, f"/default_pg/{self._arrival}", self._marked.copy)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.stop()
        self.root = None  # On rank 0 it holds the port.


class _Keeper:
    """A new rank 0 starts an empty store, and torch holds it until all ranks have arrived there."""

    def __init__(
        self, address: tuple[str, int], arrival: str, flags: Callable[[], Iterable[str]]
    ) -> None:
        self._address, self._arrival, self._flags = address, arrival, flags
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._connection: socket.socket | None = None
        threading.Thread(target=self._run, name="manyworld-store", daemon=True).start()

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # The socket is also the parent's.
        self._stopped.set()
        if (connection := self._connection) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        while not self._stopped.is_set():
            with (
                contextlib.suppress(OSError),
                socket.create_connection(self._address, timeout=2.0) as self._connection,
            ):
                # With nobody listening, a dial on one machine can be given that very port.
                dialled_itself = self._connection.getsockname() == self._connection.getpeername()
                if dialled_itself:
                    linger = struct.pack("ii", 1, 0)
                    self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                elif not self._stopped.is_set():
                    self._attend(self._connection)
            self._stopped.wait(_RETRY_SECONDS)

    def _attend(self, connection: socket.socket) -> None:
        def add(key: str) -> int:
            name = key.encode()
            request = struct.pack(f"=BQ{len(name)}sq", _ADD, len(name), name, 1)
            connection.sendall(request, socket.MSG_NOSIGNAL)
            answer = connection.recv(8, socket.MSG_WAITALL)
            if len(answer) != 8:
                raise ConnectionResetError
            return int(struct.unpack("=q", answer)[0])

        connection.settimeout(None)
        # A machine that loses its power closes nothing.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            connection.setsockopt(socket.IPPROTO_TCP, option, 3)
        connection.sendall(struct.pack("=BI", _VALIDATE, _MAGIC), socket.MSG_NOSIGNAL)
        if add(self._arrival) == 1:
            for flag in self._flags():
                add(f"/{flag}")
            add(_ARRIVALS)
        connection.recv(1)  # It returns when the store has gone.
