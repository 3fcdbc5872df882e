#!/usr/bin/env python3
"""Measures serving from Python, each case beside its baseline, with which it takes turns.

A figure is the median over the rounds, and a result is the median of the rounds' own ratios or
differences. Each case runs in a new process, and each process computes on one thread.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import ctypes
import json
import logging
import mmap
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import manyworld as mw
from manyworld.serving import Conversation, Pool, Replica, Request

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from local_replicas import LocalReplicas, ProblemError

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
FOUR_BYTES = np.zeros(1, np.int32)
PATIENCE = 120


@dataclass
class Row:
    case: str
    what: str
    unit: str
    value: float
    baseline: float | None
    #: `value` over `baseline` ("times"), less `baseline` ("ms more"), or by itself.
    result: float
    result_unit: str
    lowest: float
    highest: float
    at_most: float | None = None
    at_least: float | None = None

    def describe(self) -> str:
        text = f"{self.case:<10} {self.what}\n{'':<10} {self.value:.4g} {self.unit}"
        if self.baseline is not None:
            text += f" against {self.baseline:.4g}: {self.result:.2f} {self.result_unit}"
            text += f" ({self.lowest:.2f} to {self.highest:.2f})"
        if self.at_most is not None:
            verdict = "meets" if self.result <= self.at_most else "MISSES"
            text += f", which {verdict} the target of at most {self.at_most:g}"
        if self.at_least is not None:
            verdict = "meets" if self.result >= self.at_least else "MISSES"
            text += f", which {verdict} the target of at least {self.at_least:g}"
        return text


def compare(
    case: str,
    what: str,
    unit: str,
    values: list[float],
    baselines: list[float],
    subtract: bool = False,
    **target: float,
) -> Row:
    results = [v - b if subtract else v / b for v, b in zip(values, baselines, strict=True)]
    value, baseline, result = map(statistics.median, (values, baselines, results))
    kind = f"{unit} more" if subtract else "times"
    return Row(
        case, what, unit, value, baseline, result, kind, min(results), max(results), **target
    )


def take_turns(rounds: int, *contenders: Callable[[], float]) -> list[list[float]]:
    """Each contender's samples. The order rotates, so that none always follows the same one."""
    samples: list[list[float]] = [[] for _ in contenders]
    for turn in range(rounds):
        for place in range(len(contenders)):
            index = (turn + place) % len(contenders)
            samples[index].append(contenders[index]())
    return samples


def wait_for_replicas(pool: Pool, count: int, links: int = 0) -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        replicas = pool.status().replicas
        if len(replicas) == count and sum(replica.links for replica in replicas) == links:
            return
        if time.monotonic() > deadline:
            alive = [process.name for process in multiprocessing.active_children()]
            joined = {replica.name: replica.links for replica in replicas}
            raise ProblemError(
                f"{count} replicas were to join; alive: {alive}; joined, with their links: {joined}"
            )
        time.sleep(0.005)


@contextlib.contextmanager
def serving(
    run: Callable[[Replica, int], None], stages: int = 1, count: int = 1, **options: Any
) -> Iterator[LocalReplicas]:
    """A pool with the default options, and `count` processes in `run` for each stage."""

    def serve(stage: int, name: str) -> None:
        run(Replica(pool.address, stage=stage, name=name, **options), stage)

    with Pool("127.0.0.1:0", stages=stages) as pool:  # noqa: SIM117
        with LocalReplicas(pool, serve, stages, count) as replicas:
            wait_for_replicas(pool, stages * count, (stages - 1) * count * count)
            yield replicas


def echo(replica: Replica, _: int) -> None:
    replica.run(lambda request: request.tensors)


def cpu_seconds(pids: list[int]) -> float:
    """Of all threads of these processes, in the kernel too."""
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if code := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(code, os.strerror(code))
        total += time.clock_gettime(clock.value)
    return total


def microseconds_per_call(submit: Callable[[], mw.Work[Any]], count: int) -> float:
    for _ in range(count // 10):
        submit().wait()
    start = time.perf_counter()
    for _ in range(count):
        submit().wait()
    return (time.perf_counter() - start) / count * 1e6


class ChatModel:
    """The chat server's model, and a prompt of 40 tokens."""

    def __init__(self) -> None:
        import chat_model

        self.library, self.model = chat_model, chat_model.load_model(chat_model.MODEL)
        question = {"role": "user", "content": "Tell me a long story about an old ship."}
        self.prompt = chat_model.prompt_of(chat_model.load_tokenizer(chat_model.MODEL), [question])
        #: The handlers' seconds for the latest prompt and token of each stage. Being only the
        #: latest, they leave out an attempt that a kill has wasted.
        self.passes = np.frombuffer(mmap.mmap(-1, 4 * 8)).reshape(2, 2)

    def run(self, replica: Replica, stage: int) -> None:
        layers = self.library.Stage(self.model, stage, 2)

        def handle(batch: list[Request]) -> Any:
            start = time.perf_counter()
            outputs = layers.handle(batch)
            self.passes[stage, int(batch[0]["input"].shape[0] == 1)] = time.perf_counter() - start
            return outputs

        replica.run_batches(handle)

    def open(self, pool: Pool) -> Conversation:
        return pool.conversation(compact=self.library.compact)


def next_token(chat: Conversation, tokens: list[int]) -> int:
    return int(chat.submit({"input": np.array(tokens)}).wait()["token"].numpy()[0])


def cpu_per_token(quick: bool) -> list[Row]:
    import torch

    chat_model, count = ChatModel(), 2 if quick else 16
    whole = chat_model.library.Stage(chat_model.model, 0, 1)
    answers: set[tuple[int, ...]] = set()

    def sample(step: Callable[[list[int]], int]) -> float:
        tokens = [step(chat_model.prompt)]
        start = cpu_seconds(pids)
        for _ in range(count):
            tokens.append(step(tokens[-1:]))
        spent = cpu_seconds(pids) - start
        answers.add(tuple(tokens))
        return spent / count * 1e3

    def split() -> float:
        with chat_model.open(replicas.pool) as chat:
            return sample(partial(next_token, chat))

    @torch.inference_mode()
    def by_transformers() -> float:
        import transformers

        cache = transformers.DynamicCache(config=chat_model.model.config)

        def step(tokens: list[int]) -> int:
            # By position, since releases of transformers differ in what they call the cache.
            output = chat_model.model(torch.tensor([tokens]), None, None, cache, logits_to_keep=1)
            return int(output.logits.argmax())

        return sample(step)

    def by_one_stage() -> float:
        caches: list[Any] = [{}]
        return sample(lambda tokens: int(whole([torch.tensor(tokens)], caches)[0].argmax()))

    with serving(chat_model.run, stages=2, count=2) as replicas:
        pids = [os.getpid(), *(replica.pid for replica in replicas.pool.status().replicas)]
        ours, theirs, unsplit = take_turns(1 if quick else 7, split, by_transformers, by_one_stage)
    if len(answers) != 1:
        raise ProblemError(f"the split and the unsplit model disagree: {answers}")
    what = "CPU per token of two stages, over that of"
    return [
        compare("cpu", f"{what} transformers' unsplit model", "ms", ours, theirs, at_most=1.1),
        compare("cpu", f"{what} the stages' own code, unsplit", "ms", ours, unsplit, at_most=1.1),
    ]


def embedding(quick: bool) -> list[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import torch
    import transformers

    torch.set_num_threads(1)
    library: Any = transformers
    library.logging.disable_progress_bar()
    model = library.AutoModel.from_pretrained(EMBEDDER).eval()
    tokenizer = library.AutoTokenizer.from_pretrained(EMBEDDER)
    batch, draws = 32, random.Random(0)
    words = ["the", "old", "ship", "left", "a", "quiet", "harbour", "before", "winter", "came"]
    texts = [
        " ".join(draws.choices(words, k=draws.randint(6, 20))) for _ in range(64 if quick else 512)
    ]
    results: dict[str, torch.Tensor] = {}

    @torch.inference_mode()
    def embed(sentences: list[str]) -> list[torch.Tensor]:
        inputs = tokenizer(sentences, padding=True, return_tensors="pt")
        sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return list(torch.nn.functional.normalize(sums))

    def run(replica: Replica, _: int) -> None:
        replica.run_batches(lambda all: embed([r.metadata.decode() for r in all]), max_batch=batch)

    def by_hand() -> Iterator[torch.Tensor]:
        for start in range(0, len(texts), batch):
            yield from embed(texts[start : start + batch])

    def served() -> Iterator[torch.Tensor]:
        pending: deque[mw.Work[mw.Message]] = deque()
        for text in texts:
            if len(pending) == 4 * batch:
                yield pending.popleft().wait().tensor.torch()
            pending.append(replicas.pool.submit(metadata=text.encode()))
        yield from (work.wait().tensor.torch() for work in pending)

    def rate(vectors: Callable[[], Iterator[torch.Tensor]]) -> float:
        start = time.perf_counter()
        results[vectors.__name__] = torch.stack(list(vectors()))
        return len(texts) / (time.perf_counter() - start)

    with serving(run) as replicas:
        rates = take_turns(1 if quick else 5, partial(rate, served), partial(rate, by_hand))
    if not results["served"].allclose(results["by_hand"], atol=1e-4):
        raise ProblemError("the served embeddings differ from those made by hand")
    what = f"Throughput at one sentence a request, over batches of {batch} by hand"
    return [compare("embedding", what, "sentences/s", rates[0], rates[1], at_least=0.9)]


def pause_after_kill(quick: bool) -> list[Row]:
    chat_model = ChatModel()
    stages = deque([0, 1])
    answers: set[int] = set()
    outside_handlers: dict[str, list[float]] = {"killed": [], "by hand": []}

    def timed(kind: str, first: Callable[[], object], chat: Conversation) -> float:
        start = time.perf_counter()
        first()
        answers.add(next_token(chat, last))
        seconds = time.perf_counter() - start
        outside_handlers[kind].append((seconds - float(chat_model.passes.sum())) * 1e3)
        return seconds * 1e3

    def warm_up() -> None:
        """A process's first pass is slower, and a replica that serves others has had it."""
        replicas.replace_and_thaw()
        wait_for_replicas(pool, 4, links=4)
        while not all(replica.served for replica in pool.status().replicas):
            for work in [pool.submit({"input": np.array(history)}) for _ in range(2)]:
                work.wait()

    def killed() -> float:
        warm_up()
        with chat_model.open(pool) as chat:
            for tokens in (history[:-4], *([token] for token in history[-4:])):
                next_token(chat, tokens)
            stages.rotate()
            status = pool.status()
            (pid,) = (r.pid for r in status.replicas if r.conversations and r.stage == stages[0])
            pause = timed("killed", partial(os.kill, pid, signal.SIGKILL), chat)
        next(p for p in replicas.stages[stages[0]] if p.pid == pid).join()
        if pool.status().replays != status.replays + 1:
            raise ProblemError("the kill did not cause exactly one replay")
        return pause

    def replayed_by_hand() -> float:
        warm_up()
        with chat_model.open(pool) as chat:
            return timed("by hand", partial(next_token, chat, history), chat)

    history, last = chat_model.prompt[:-1], chat_model.prompt[-1:]
    with serving(chat_model.run, stages=2, count=2) as replicas:
        pool = replicas.pool
        pauses, replays = take_turns(1 if quick else 16, killed, replayed_by_hand)
    if len(answers) != 1:
        raise ProblemError(f"a kill changed the next token: {answers}")
    what = (
        f"From a SIGKILL to the next token, less {len(history)} tokens in one step and that token"
    )
    rest = "The same without those passes of the model, whose time varies by more than the target"
    killed_rest, by_hand_rest = outside_handlers.values()
    return [
        compare("pause", what, "ms", pauses, replays, subtract=True, at_most=10),
        compare("pause", rest, "ms", killed_rest, by_hand_rest, subtract=True, at_most=10),
    ]


def slow_replica(quick: bool) -> list[Row]:
    handler_seconds, count = 0.01, 60 if quick else 600
    half_load = 3 / handler_seconds / 2

    async def timed(pool: Pool, due: float) -> float:
        await pool.submit(FOUR_BYTES)
        return time.perf_counter() - due

    async def latencies(replicas: LocalReplicas, draws: random.Random) -> list[float]:
        tasks, due = [], time.perf_counter()
        for _ in range(count):
            due += draws.expovariate(half_load)
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(timed(replicas.pool, due)))
        return await asyncio.gather(*tasks)

    def sample(joins: bool, draws: random.Random) -> float:
        seconds = handler_seconds
        with serving(lambda replica, _: replica.run(lambda _: time.sleep(seconds)), 1, 3) as three:
            for work in [three.pool.submit(FOUR_BYTES) for _ in range(30)]:
                work.wait()
            if joins:
                seconds *= 5  # For the processes that are forked from now on.
                three.start(0)
                wait_for_replicas(three.pool, 4)
            return float(np.percentile(asyncio.run(latencies(three, draws)), 99)) * 1e3

    contenders = (partial(sample, joins, random.Random(0)) for joins in (True, False))
    four, three = take_turns(1 if quick else 5, *contenders)
    what = "99th percentile at half load once a replica 5 times slower has joined three"
    return [compare("slow", what, "ms", four, three, at_most=1.5)]


def round_trip(quick: bool) -> list[Row]:
    def sample(count: int) -> float:
        with serving(echo, count=count) as replicas:
            submit = partial(replicas.pool.submit, FOUR_BYTES)
            return microseconds_per_call(submit, 100 if quick else 10_000)

    two, one = take_turns(1 if quick else 11, partial(sample, 2), partial(sample, 1))
    what = "A round trip of 4 bytes with two replicas, over one"
    return [compare("round-trip", what, "us", two, one, at_most=1.3)]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def idle_conversations(quick: bool) -> list[Row]:
    counts, rows, idle = (0, 100, 1000) if quick else (0, 10_000, 100_000), [], []
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(serving(echo, max_conversations=1 << 17)).pool for _ in counts]
        for pool, count in zip(pools[1:], counts[1:], strict=True):
            before = resident_bytes()
            for _ in range(count):
                idle.append(pool.conversation())
                idle[-1].submit(FOUR_BYTES).wait()
            each = (resident_bytes() - before) / count / 1024
            what = f"The leader's memory for each of {count:,} idle conversations of one step"
            rows.append(Row("idle", what, "KiB", each, None, each, "KiB", each, each, at_most=4))

        def sample(pool: Pool) -> float:
            with pool.conversation() as chat:
                return microseconds_per_call(
                    partial(chat.submit, FOUR_BYTES), 100 if quick else 5000
                )

        none, *some = take_turns(1 if quick else 15, *(partial(sample, pool) for pool in pools))
        for pool, count, costs in zip(pools[1:], counts[1:], some, strict=True):
            if pool.status().conversations < count:
                raise ProblemError("the idle conversations did not stay open")
            what = f"A step beside {count:,} idle conversations, over one beside none"
            rows.append(compare("idle", what, "us", costs, none, at_most=1.2))
    return rows


CASES = {
    "cpu": cpu_per_token,
    "embedding": embedding,
    "pause": pause_after_kill,
    "slow": slow_replica,
    "round-trip": round_trip,
    "idle": idle_conversations,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--quick", action="store_true", help="only see that the cases run")
    parser.add_argument("--json", action="store_true", help="one object per line")
    options = parser.parse_args()
    logging.getLogger("manyworld").setLevel(logging.ERROR)
    for case in options.case:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                rows = process.submit(CASES[case], options.quick).result()
            except (ProblemError, mw.Error) as error:
                sys.exit(f"{parser.prog}: {case}: {error}")
        for row in rows:
            print(json.dumps(asdict(row)) if options.json else row.describe(), flush=True)


if __name__ == "__main__":
    main()
