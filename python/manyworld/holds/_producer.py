"""Producer: holds blocks under keys, and sends them to the consumers that ask."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from typing import Literal, Self, SupportsIndex, TypeAlias, Unpack

from .. import _exit
from .._core import Message, Peer, Work
from .._manager import WorldManager
from .._types import Seconds, Tensors, WorldOptions
from ..errors import (
    ClosedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    QueueFullError,
    TimeoutError,
)
from . import _wire
from ._common import CLOSE_SECONDS, error_of, join_unless_current, positive_seconds
from ._outcome import Outcome
from ._pools import Pools
from ._wire import Ask, Decline, NotHeldError, Refusal

#: Why a hold was released.
Release: TypeAlias = Literal["pulled", "declined", "expired", "withdrawn"]

#: The released keys that are remembered, to tell a late consumer what became of them.
_REMEMBERED_KEYS = 4096
_MAX_EARLY_ASKS = 64
#: A consumer has this long to take its answer, even if the lease ends sooner.
_LEAST_ANSWER_SECONDS = 1.0


class Hold(Outcome[Release]):
    """Its result says why it was released. From then on nothing reads its blocks."""

    def __init__(self, key: str, withdraw: Callable[[str], None]) -> None:
        super().__init__()
        self.key = key
        self._withdraw = withdraw
        #: Empty while the key is only promised.
        self._index: list[int] = []
        self._label = ""
        self._stream: int | None = None
        self._expiry = math.inf
        self._early_asks: list[tuple[Peer, Ask]] = []
        self._sends: set[Work[None]] = set()
        #: Once this is set, no send starts, and the last one to end releases the hold.
        self._reason: Release | None = None

    def _give_up(self) -> None:
        self._withdraw(self.key)


class Producer:
    """Listens at `address`, for any number of consumers. Every call is thread-safe.

    `pools` is a tensor or a list of tensors, with blocks along `dim`. A consumer is refused unless
    its pools have the same dtypes and block shapes, and it has an equal `layout`, such as
    `{"model": "llama"}`. `options` are those of `WorldManager.accept`.
    It keeps its port, its threads and `pools` until `close`, even if you drop it.
    """

    def __init__(
        self,
        pools: Tensors,
        address: str,
        *,
        dim: int = 0,
        layout: Mapping[str, object] | None = None,
        lease: Seconds = 60.0,
        token: str | bytes | None = None,
        token_file: str | PathLike[str] | None = None,
        logger: logging.Logger | None = None,
        **options: Unpack[WorldOptions],
    ) -> None:
        self._pools = Pools(pools, dim, layout)
        self._lease = positive_seconds(lease, "lease")
        self._log = logger or logging.getLogger("manyworld")
        self._lock = threading.Lock()
        self._holds: dict[str, Hold] = {}
        self._released: OrderedDict[str, Release] = OrderedDict()
        self._unannounced: list[tuple[Hold, Release]] = []
        #: No lease ends before this.
        self._next_expiry = math.inf
        self._receive: Work[Message] | None = None
        self._closed = False
        #: For `status()` and `metrics()`.
        self.manager = WorldManager(token=token, token_file=token_file, logger=logger)
        try:
            acceptor = self.manager.accept(_wire.WORLD_PREFIX + "*", 2, address, **options)
        except BaseException:
            self.manager.close()
            raise
        #: With the real port, if port 0 was asked for.
        self.address = acceptor.address
        self._thread = threading.Thread(target=self._serve, name="mw-producer", daemon=True)
        self._thread.start()
        _exit.close_at_exit(self)

    @property
    def held(self) -> int:
        """The number of keys that are held or promised."""
        return len(self._holds)

    def hold(
        self,
        index: Iterable[SupportsIndex],
        *,
        label: str = "",
        lease: Seconds | None = None,
        key: str | None = None,
    ) -> Hold:
        """Offers the blocks `index`. Leave them unchanged until the hold is done.

        A pull must give the same `label`, such as a hash of what the blocks stand for. `key` is one
        from `new_key`, which may have been promised.
        """
        numbers = self._pools.checked(index)
        seconds = self._lease if lease is None else positive_seconds(lease, "lease")
        _wire.check_label(label)
        stream = self._pools.current_stream()
        with self._changing():
            hold = self._holds.get(key) if isinstance(key, str) else None
            if hold is None or hold._index:
                hold = self._add(_wire.new_key() if key is None else key)
            hold._index, hold._label, hold._stream = numbers, label, stream
            hold._expiry = time.monotonic() + seconds
            if hold._expiry < self._next_expiry:
                self._next_expiry = hold._expiry
                if self._receive is not None:
                    self._receive.cancel()  # The thread then waits for the new time.
            self._answer_early_asks(hold)
            self._release_if_unread(hold)
        return hold

    def promise(self, key: str) -> None:
        """Makes pulls of `key` wait for its `hold`. One of `hold` and `withdraw` must follow."""
        with self._changing():
            self._add(key)

    def withdraw(self, key: str | Hold) -> None:
        """Ends a promise, or releases a hold once no send reads it. Other keys are ignored."""
        key = key.key if isinstance(key, Hold) else key
        _wire.check_key(key)
        with self._changing():
            if hold := self._holds.get(key):
                self._withdraw(hold)

    def close(self) -> None:
        """Withdraws every hold. Sends get a second to finish, and then nothing reads the pools."""
        with self._changing():
            self._closed = True
            holds = list(self._holds.values())
            for hold in holds:
                self._withdraw(hold)
            sends = [(hold, send) for hold in holds for send in hold._sends]
        with contextlib.suppress(TimeoutError):
            self.manager.close(CLOSE_SECONDS)
        # Their callbacks may not have run, if this is a callback itself.
        for hold, send in sends:
            self._on_sent(hold, None, send)
        join_unless_current(self._thread)
        _exit.forget(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Locks. Holds that are released meanwhile end after the unlock, since that calls back."""
        with self._lock:
            yield
            released, self._unannounced = self._unannounced, []
        for hold, reason in released:
            hold._future.set_result(reason)

    def _serve(self) -> None:
        while True:
            with self._lock:
                left = self._next_expiry - time.monotonic()
                timeout = None if left == math.inf else max(left, 0.001)
                receive = self._receive = self.manager.recv_any(timeout=timeout)
            message = None
            try:
                message = receive.wait()
            except ClosedError:
                return
            except Error:
                pass  # A lease is new or has ended, or a consumer has gone, which its sends tell.
            with self._changing():
                self._expire()
                if message is not None:
                    self._read(message)

    def _on_sent(self, hold: Hold, asked: tuple[Peer, Ask] | None, send: Work[None]) -> None:
        error = error_of(send)
        with self._changing():
            if send not in hold._sends:
                return
            hold._sends.remove(send)
            if error is None:
                hold._reason = "pulled"
            elif asked is not None:
                # The hold stays, for another consumer or another try.
                self._refuse(*asked, error)
            self._release_if_unread(hold)

    # The rest run under the lock.

    def _add(self, key: str) -> Hold:
        _wire.check_key(key)
        if self._closed:
            raise ClosedError("the producer is closed")
        if key in self._holds or key in self._released:
            raise InvalidArgumentError(
                "the key has been used; make one with new_key() for each hold"
            )
        hold = self._holds[key] = Hold(key, self.withdraw)
        return hold

    def _read(self, message: Message) -> None:
        note = _wire.decode(message.metadata)
        if isinstance(note, Ask):
            self._answer(message.sender, note)
        elif isinstance(note, Decline):
            if hold := self._holds.get(note.key):
                self._end(hold, "declined")
        else:
            self._log.warning(
                "world %r sent something other than a pull", message.sender.world_name
            )
            with contextlib.suppress(Error):
                message.sender.evict("it sent something other than a pull")

    def _answer(self, peer: Peer, ask: Ask) -> None:
        try:
            hold = self._hold_for(ask)
            if hold._index:
                self._send(hold, peer, ask)
            elif len(hold._early_asks) < _MAX_EARLY_ASKS:
                hold._early_asks.append((peer, ask))
            else:
                raise QueueFullError(f"{_MAX_EARLY_ASKS} pulls wait for this key already")
        except Error as error:
            self._refuse(peer, ask, error)
        except (ValueError, TypeError, MemoryError) as error:
            # Such as a pool that was resized. The thread must live, or no lease would end.
            self._refuse(peer, ask, Error(f"its blocks cannot be sent: {error!r}"))

    def _answer_early_asks(self, hold: Hold) -> None:
        asks, hold._early_asks = hold._early_asks, []
        for peer, ask in asks:
            self._answer(peer, ask)

    def _hold_for(self, ask: Ask) -> Hold:
        if difference := self._pools.difference(ask.layout):
            raise MismatchError(difference)
        hold = self._holds.get(ask.key)
        if reason := (hold._reason if hold else self._released.get(ask.key)):
            raise NotHeldError(f"the hold was released as {reason}")
        if hold is None:
            raise NotHeldError("the key is unknown: it is wrong, old, or from before a restart")
        return hold

    def _send(self, hold: Hold, peer: Peer, ask: Ask) -> None:
        if ask.label != hold._label:
            raise MismatchError("the hold has another label")
        end = ask.start + ask.count
        if not 0 <= ask.start < end <= len(hold._index):
            raise InvalidArgumentError(
                f"it asks for blocks {ask.start} to {end - 1} of a hold that has {len(hold._index)}"
            )
        send = peer.send(
            self._pools.select(hold._index[ask.start : end]),
            tag=ask.number,
            timeout=max(hold._expiry - time.monotonic(), _LEAST_ANSWER_SECONDS),
            stream=hold._stream,
        )
        hold._sends.add(send)
        send.add_done_callback(partial(self._on_sent, hold, (peer, ask)))

    def _refuse(self, peer: Peer, ask: Ask, error: Error) -> None:
        if peer.connected:
            note = _wire.encode(Refusal(ask.number, error.code, error.cause))
            sent = peer.send([], tag=_wire.NOTES, metadata=note, timeout=self._lease)
            sent.add_done_callback(error_of)  # If it is lost, the pull times out.

    def _expire(self) -> None:
        now = time.monotonic()
        if now < self._next_expiry:
            return
        for hold in [hold for hold in self._holds.values() if hold._expiry <= now]:
            self._end(hold, "expired")
        expiries = (hold._expiry for hold in self._holds.values() if hold._reason is None)
        self._next_expiry = min(expiries, default=math.inf)

    def _end(self, hold: Hold, reason: Release) -> None:
        hold._reason = hold._reason or reason
        self._answer_early_asks(hold)
        self._release_if_unread(hold)

    def _withdraw(self, hold: Hold) -> None:
        for send in hold._sends:
            send.cancel()
        self._end(hold, "withdrawn")
        if not hold._index:
            self._release(hold, "withdrawn")

    def _release_if_unread(self, hold: Hold) -> None:
        # A promise that was declined stays, so that its `hold` finds it.
        if hold._reason and hold._index and not hold._sends:
            self._release(hold, hold._reason)

    def _release(self, hold: Hold, reason: Release) -> None:
        del self._holds[hold.key]
        self._released[hold.key] = reason
        if len(self._released) > _REMEMBERED_KEYS:
            self._released.popitem(last=False)
        self._unannounced.append((hold, reason))
