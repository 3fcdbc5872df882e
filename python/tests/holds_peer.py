"""One side of test_holds_faults.py, as a process that does what each line of its input says.

Usage: holds_peer.py BACKEND WATCHDOG [ADDRESS]. With an address it is a producer.
"""

import json
import sys

import numpy as np

import manyworld as mw
from manyworld import holds

#: 8 MiB in all, so that a pull can be many times a ring or a socket's buffer.
LAYERS, BLOCKS, WIDTH = 2, 64, 16384
MARKER = -1


class Side:
    def __init__(self, backend, watchdog, address=None):
        self.pool = np.full((LAYERS, BLOCKS, WIDTH), MARKER, np.int32)
        options = {"backend": backend, "timeout": float(watchdog)}
        if address:
            self.side = holds.Producer(list(self.pool), address, **options)
        else:
            self.side = holds.Consumer(list(self.pool), **options)
        self.started, self.ends = [], []

    def address(self):
        return self.side.address

    def start(self, outcome, index):
        """The moment that it ends, its blocks are read and then given to another use."""

        def on_end(_):
            blocks = self.pool[:, index]
            self.pool[:, index] = MARKER
            try:
                result = outcome.wait()
            except mw.Error as error:
                result = error.code
            lows, highs = blocks.min(axis=(0, 2)).tolist(), blocks.max(axis=(0, 2)).tolist()
            self.ends.append({"index": index, "result": result, "lows": lows, "highs": highs})

        self.started.append(outcome)
        outcome.add_done_callback(on_end)

    def hold(self, index, values, lease):
        self.pool[:, index] = np.array(values)[:, None]
        hold = self.side.hold(index, lease=lease)
        self.start(hold, index)
        return hold.key

    def pull(self, address, keys, indexes, timeout):
        for key, index in zip(keys, indexes, strict=True):
            self.start(self.side.pull(address, key, index, timeout=timeout), index)

    def state(self):
        worlds = self.side.manager.status().worlds
        peers = [peer for world in worlds for peer in world.peers]
        return {
            "pending": len(self.started) - len(self.ends),
            "held": getattr(self.side, "held", 0),
            "worlds": len(worlds),
            "busy": sum(p.pending_sends + p.pending_receives + p.queued_messages for p in peers),
        }

    def take_ends(self):
        assert len(self.started) == len(self.ends), "something ended twice"
        ends, self.started, self.ends = self.ends, [], []
        return ends

    def is_all_markers(self):
        return bool(self.pool.min() == self.pool.max() == MARKER)


if __name__ == "__main__":
    side = Side(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if (answer := getattr(side, method)(*arguments)) is not None:
            print(json.dumps(answer), flush=True)
