"""Consumer: pulls held blocks from any number of producers into its own."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from typing import Any, Self, SupportsIndex, Unpack

from .. import _exit
from .._core import Message, Peer, Work
from .._manager import WorldManager
from .._types import Seconds, Tensors, WorldOptions
from ..errors import CancelledError, ClosedError, Error, InvalidArgumentError, TimeoutError
from . import _wire
from ._common import CLOSE_SECONDS, error_of, integer, join_unless_current, positive_seconds
from ._connections import Connection, Connections
from ._outcome import Outcome
from ._pools import Pools
from ._wire import Ask, Decline, Refusal


class Pull(Outcome[None]):
    """Once it is done, well or badly, it never writes again. Dropping it does not stop it."""

    def __init__(
        self,
        ask: Ask,
        index: list[int],
        connection: Connection,
        timeout: float,
        stream: int | None,
        stop: Callable[[Pull, Error], None],
    ) -> None:
        super().__init__()
        self._ask, self._index, self._connection, self._stream = ask, index, connection, stream
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._stop = stop
        #: The wait for the connection, and then the receive.
        self._work: Work[Any] | None = None
        #: The session that the ask went to.
        self._peer: Peer | None = None
        #: Why `_work` was cancelled.
        self._stopped_by: Error | None = None

    def cancel(self) -> None:
        """Ends it with CancelledError and declines the hold, unless its blocks are on their way.

        It returns at once. The blocks are yours again only when the pull is done.
        """
        self._stop(self, CancelledError("the pull was cancelled"))

    def _give_up(self) -> None:
        self.cancel()


class Consumer:
    """It dials a producer at the first pull from it. Every call is thread-safe, and none waits.

    `pools`, `dim` and `layout` are as for `Producer`. `options` are those of `WorldManager.join`.
    It keeps its threads and `pools` until `close`, even if you drop it.
    """

    def __init__(
        self,
        pools: Tensors,
        *,
        dim: int = 0,
        layout: Mapping[str, object] | None = None,
        token: str | bytes | None = None,
        token_file: str | PathLike[str] | None = None,
        logger: logging.Logger | None = None,
        **options: Unpack[WorldOptions],
    ) -> None:
        self._pools = Pools(pools, dim, layout)
        self._pools.check_destination()
        self._lock = threading.RLock()
        self._pulls: dict[int, Pull] = {}
        self._numbers = itertools.count(_wire.NOTES + 1)
        #: The blocks of the unfinished pulls.
        self._busy: set[int] = set()
        self._closed = False
        #: For `status()` and `metrics()`.
        self.manager = WorldManager(token=token, token_file=token_file, logger=logger)
        try:
            self._connections = Connections(self.manager, options)
        except BaseException:
            self.manager.close()
            raise
        self._thread = threading.Thread(target=self._listen, name="mw-consumer", daemon=True)
        self._thread.start()
        _exit.close_at_exit(self)

    def pull(
        self,
        producer: str,
        key: str,
        index: Iterable[SupportsIndex],
        *,
        start: int = 0,
        label: str = "",
        timeout: Seconds | None = None,
    ) -> Pull:
        """Fills the blocks `index` with those held under `key`, but for the first `start` of them.

        `producer` is its address. The blocks must have begun to move within `timeout`, which by
        default is five times the watchdog's. Leave them alone until the pull is done.
        """
        numbers = self._pools.checked(index)
        _wire.check_key(key)
        _wire.check_label(label)
        if (start := integer(start, "start")) < 0:
            raise InvalidArgumentError(f"start is {start}, and cannot be negative")
        if len(set(numbers)) < len(numbers):
            raise InvalidArgumentError(f"index repeats {Counter(numbers).most_common(1)[0][0]}")
        default = 5 * self._connections.watchdog_seconds
        seconds = default if timeout is None else positive_seconds(timeout, "timeout")
        stream = self._pools.current_stream()
        with self._lock:
            if taken := self._busy.intersection(numbers):
                raise InvalidArgumentError(f"an unfinished pull writes block {min(taken)}")
            connection = self._use(producer)
            ask = Ask(next(self._numbers), key, start, len(numbers), label, self._pools.layout)
            pull = Pull(ask, numbers, connection, seconds, stream, self._stop)
            self._pulls[ask.number] = pull
            self._busy.update(numbers)
            error = self._advance(pull)
        if error:
            self._finish(pull, error)
        return pull

    def decline(self, producer: str, key: str) -> None:
        """Has the hold released without a pull. If the producer is out of reach, its lease does."""
        _wire.check_key(key)
        with self._lock:
            connection = self._use(producer)
            if connection.peer() is not None:
                self._send_decline(connection, key)
                return
            connected = connection.wait(self._connections.watchdog_seconds)
            connected.add_done_callback(lambda _: self._send_decline(connection, key))

    def close(self) -> None:
        """Ends every pull. Transfers get a second to finish, and then nothing writes the pools."""
        with self._lock:
            pulls = list(self._pulls.values())
            for pull in pulls:
                self._stop(pull, ClosedError("the consumer was closed"))
            self._closed = True
        with contextlib.suppress(TimeoutError):
            self.manager.close(CLOSE_SECONDS)
        # Their callbacks may not have run, if this is a callback itself.
        for pull in pulls:
            if pull._work is not None:
                self._on_work_done(pull, pull._work)
        join_unless_current(self._thread)
        _exit.forget(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _use(self, producer: str) -> Connection:
        if self._closed:
            raise ClosedError("the consumer is closed")
        return self._connections.use(producer)

    def _advance(self, pull: Pull) -> Error | None:
        """Under the lock: asks, or waits for the connection. An error is the pull's end."""
        left = max(pull._deadline - time.monotonic(), 0.001)
        work: Work[Any]
        if (peer := pull._connection.peer()) is None:
            work = pull._connection.wait(min(left, self._connections.watchdog_seconds))
        else:
            # The receive comes first, so that the blocks never wait for this program.
            try:
                blocks = self._pools.select(pull._index)
                tag = pull._ask.number
                work = peer.recv_into(blocks, tag=tag, timeout=left, stream=pull._stream)
            except (ValueError, TypeError) as error:  # Such as a pool that is read-only.
                return InvalidArgumentError(str(error))
            pull._peer = peer
            if not work.done():
                note = _wire.encode(pull._ask)
                asked = peer.send([], tag=_wire.NOTES, metadata=note, timeout=left)
                asked.add_done_callback(partial(self._on_asked, pull))
        pull._work = work
        work.add_done_callback(partial(self._on_work_done, pull))
        return None

    def _on_asked(self, pull: Pull, asked: Work[None]) -> None:
        if error := error_of(asked):
            self._stop(pull, error)

    def _stop(self, pull: Pull, error: Error) -> None:
        with self._lock:
            if pull._work is not None and pull._stopped_by is None:
                pull._stopped_by = error
                pull._work.cancel()

    def _on_work_done(self, pull: Pull, work: Work[Any]) -> None:
        error = error_of(work)
        with self._lock:
            if pull._work is not work:
                return
            pull._work = None
            asked = pull._peer is not None
            if pull._stopped_by and (isinstance(error, CancelledError) or not asked):
                error = pull._stopped_by
            elif isinstance(error, TimeoutError):
                error = self._timeout_error(pull, error)
            elif error is None and not asked and (error := self._advance(pull)) is None:
                return
            given_up = isinstance(error, CancelledError) or (asked and type(error) is TimeoutError)
            if given_up and not self._closed:
                self.decline(pull._connection.address, pull._ask.key)
        self._finish(pull, error)

    def _timeout_error(self, pull: Pull, error: Error) -> Error:
        producer = f"the producer at {pull._connection.address}"
        if pull._peer is None:
            return TimeoutError(f"{producer} cannot be reached: {error.cause}")
        return TimeoutError(f"{producer} is alive, but did not answer in {pull._timeout:g} s")

    def _finish(self, pull: Pull, error: Error | None) -> None:
        with self._lock:
            del self._pulls[pull._ask.number]
            self._busy.difference_update(pull._index)
            self._connections.let_go(pull._connection)
        if error is None:
            pull._future.set_result(None)
        else:
            pull._future.set_exception(error)

    def _send_decline(self, connection: Connection, key: str) -> None:
        with self._lock:
            if (peer := connection.peer()) is not None:
                note, timeout = _wire.encode(Decline(key)), self._connections.watchdog_seconds
                sent = peer.send([], tag=_wire.NOTES, metadata=note, timeout=timeout)
                sent.add_done_callback(error_of)
            self._connections.let_go(connection)

    def _listen(self) -> None:
        """The inbox gets what no pull waits for: refusals, losses, and blocks that are late."""
        while True:
            try:
                self._read(self.manager.recv_any().wait())
            except ClosedError:
                return
            except Error:
                with self._lock:
                    self._connections.leave_dead()

    def _read(self, message: Message) -> None:
        note = _wire.decode(message.metadata) if message.tag == _wire.NOTES else None
        if isinstance(note, Refusal):
            with self._lock:
                pull = self._pulls.get(note.number)
                if pull is not None and pull._peer == message.sender:
                    self._stop(pull, note.error(pull._connection.address))
