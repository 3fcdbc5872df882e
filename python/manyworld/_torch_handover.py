"""AddressHandover: lets a subgroup form after rank 0 has finished and closed the store."""

from __future__ import annotations

import contextlib

from ._core import World
from ._torch_regrouping import ADDRESS_TAG
from .errors import Error

_WAIT_SECONDS = 0.05


class AddressHandover:
    """Passes the address of a subgroup's host to its members through the job's first world."""

    def __init__(self, first: World, subgroup: World, global_ranks: list[int]) -> None:
        #: Set on a member that has to join again, at this address.
        self.address: str | None = None
        self._first, self._subgroup, self._ranks = first, subgroup, global_ranks
        self._sent = False

    def advance(self) -> None:
        """Call it now and then, while the subgroup is forming and there is no store."""
        first, subgroup = self._first, self._subgroup
        # A rank that is lost is reported by the wait for the subgroup.
        with contextlib.suppress(Error):
            if subgroup.rank == 0 and not self._sent:
                self._sent = True
                note = f"{subgroup.name} {subgroup.address}"
                for rank, global_rank in enumerate(self._ranks):
                    if rank != 0 and subgroup.peer(rank) is None:
                        first.send([], global_rank, tag=ADDRESS_TAG, metadata=note).detach()
            elif subgroup.rank != 0 and subgroup.peer(0) is None:
                heard = first.recv(self._ranks[0], tag=ADDRESS_TAG, timeout=_WAIT_SECONDS).wait()
                name, address = heard.metadata.decode().split()
                if name == subgroup.name and subgroup.peer(0) is None:
                    self.address = address
