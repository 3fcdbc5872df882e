"""The exceptions: one class for each error code."""

from __future__ import annotations

import builtins
import logging
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from ._core import Peer

_by_code: dict[str, type[Error]] = {}


class Error(Exception):
    """What went wrong, in which world and with which rank."""

    code: ClassVar[str] = "internal"
    #: Empty if the error is not about one world.
    world: str
    #: The other member's rank, if the error is about one.
    rank: int | None
    #: For people; its wording can change.
    cause: str
    #: The session concerned, if there was one.
    peer: Peer | None

    def __init__(
        self,
        message: str = "",
        world: str = "",
        rank: int | None = None,
        cause: str = "",
        peer: Peer | None = None,
    ) -> None:
        super().__init__(message)
        self.world, self.rank, self.cause, self.peer = world, rank, cause or message, peer

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            _by_code.setdefault(cls.code, cls)

    def __reduce__(self) -> tuple[Any, ...]:
        # A session cannot leave its process, but the rest should survive a process pool.
        return type(self), (str(self), self.world, self.rank, self.cause)


class InvalidArgumentError(Error, ValueError):
    """The call itself is wrong; nothing was done."""

    code = "invalid_argument"


class TimeoutError(Error, builtins.TimeoutError):
    """The operation's own timeout passed."""

    code = "timeout"


class CancelledError(Error):
    """`cancel()` came before the match."""

    code = "cancelled"


class ClosedError(Error):
    """This process left the world, or closed the inbox or the manager."""

    code = "closed"


class PeerError(Error, ConnectionError):
    """The session with another member has ended, with or without a goodbye."""


class PeerLostError(PeerError):
    """A crash, a freeze, a partition or an eviction."""

    code = "peer_lost"


class PeerLeftError(PeerError):
    """The member said goodbye."""

    code = "peer_left"


class MismatchError(Error):
    """The buffers of `recv_into` do not fit, or the ranks' collectives differ."""

    code = "mismatch"


class QueueFullError(Error):
    """Too many unfinished operations."""

    code = "queue_full"


class EvictedError(Error):
    """Another member threw this one out. The world is closed."""

    code = "evicted"


class ReplacedError(Error):
    """Another process now holds this rank. The world is closed."""

    code = "replaced"


class IncompatibleError(Error):
    """The host has another size, backend or wire version. The world is closed."""

    code = "incompatible"


class AddressInUseError(Error):
    """The port is busy."""

    code = "address_in_use"


class NameInUseError(Error):
    """This manager is already in a world of that name."""

    code = "name_in_use"


class UnavailableError(Error):
    """The backend or device cannot be used here."""

    code = "unavailable"


class ResourceExhaustedError(Error):
    """Out of memory or descriptors, or the allocator failed."""

    code = "resource_exhausted"


class ForkedError(Error):
    """The handle was inherited through `fork()`."""

    code = "forked"


class InternalError(Error):
    """A fault in Manyworld, or an unexpected one from the system."""

    code = "internal"


class UnauthorizedError(Error):
    """The other side needs a token, or another one."""

    code = "unauthorized"


class TooLargeError(Error):
    """Beyond a limit in the options, which the cause names. Nothing was done."""

    code = "too_large"


class HandlerFailedError(Error):
    """A replica's handler raised an exception."""

    code = "handler_failed"


class TooManyAttemptsError(Error):
    """A request has lost too many replicas, and is not tried again."""

    code = "too_many_attempts"


class ConversationLostError(Error):
    """A conversation's state is gone, and cannot be replayed."""

    code = "conversation_lost"


class TooFewSurvivorsError(Error):
    """`shrink` found fewer ranks than it needs."""

    code = "too_few_survivors"


class LeftOutError(Error):
    """The others have shrunk the world without this rank."""

    code = "left_out"


def _make(
    code: str, message: str, world: str, rank: int | None, cause: str, peer: Peer | None
) -> Error:
    return _by_code[code](message, world, rank, cause, peer)


def _report(exception: BaseException) -> None:
    logging.getLogger("manyworld").error("a callback raised an exception", exc_info=exception)
