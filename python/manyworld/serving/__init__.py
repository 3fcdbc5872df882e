"""Pool and Replica: requests, conversations and generations that outlive what serves them."""

from .._core import Request
from ..errors import ConversationLostError, HandlerFailedError, TooManyAttemptsError
from ._conversation import Conversation
from ._generation import Generation
from ._handlers import AsyncHandler, BatchHandler, Handler, Output, Reply, Unhealthy
from ._member import Options
from ._pool import Pool
from ._replica import Replica, serve
from ._status import (
    Distribution,
    HandlerTotals,
    ModelStatus,
    PoolStatus,
    ReplicaActivity,
    ReplicaStatus,
    StageStatus,
)

__all__ = [
    "AsyncHandler",
    "BatchHandler",
    "Conversation",
    "ConversationLostError",
    "Distribution",
    "Generation",
    "Handler",
    "HandlerFailedError",
    "HandlerTotals",
    "ModelStatus",
    "Options",
    "Output",
    "Pool",
    "PoolStatus",
    "Replica",
    "ReplicaActivity",
    "ReplicaStatus",
    "Reply",
    "Request",
    "StageStatus",
    "TooManyAttemptsError",
    "Unhealthy",
    "serve",
]
