"""What the backend keeps in torch's store: where hosts are, and which life of a job this is."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
from typing import Any

from torch._C._distributed_c10d import FileStore, PrefixStore, TCPStore
from torch.distributed import DistError

from ._core import _StoreRejoiner


class JobFlags:
    """Flags that all ranks of one job see. `store` is that of the job's first group."""

    def __init__(self, store: Any) -> None:
        root: Any = store
        while isinstance(root, PrefixStore):
            root = root.underlying_store
        self.root = root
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
        if isinstance(self.root, TCPStore):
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
        in_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if isinstance(self.root, TCPStore) and not in_agent:
            arrival = f"default_pg/{self._arrival}"
            self._rejoiner = _StoreRejoiner(self.root.host, self.root.port, arrival, self._marked)

    def close(self) -> None:
        if self._rejoiner is not None:
            self._rejoiner.stop()
            self._rejoiner = None  # It holds a descriptor.
        self.root = None  # On rank 0 it holds the port.
