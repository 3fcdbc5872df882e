#!/usr/bin/env python3
"""Labels each line of a file with DistilBERT, split into two stages of replicas that may die.

It needs torch, transformers 5 and tqdm. See docs/serving.md.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import manyworld as mw
from local_replicas import EVICTED, LocalReplicas, ProblemError, print_status
from manyworld.serving import Pool, Replica

if TYPE_CHECKING:
    import torch

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STAGES = 2
#: Far more than 512 tokens hold, so cutting here only spares the tokenizer.
MAX_CHARACTERS = 50_000
#: How far the logits may be from the unsplit model's, in float32.
TOLERANCE = 1e-3


def read_lines(path: str) -> list[str]:
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read()
    except OSError as error:
        raise ProblemError(f"cannot read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ProblemError(
            f"{path!r} is not UTF-8: line {line} has the byte {error.object[error.start]:#04x};"
            " save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ProblemError(f"{path!r} has NUL bytes, so it is not text; save it as UTF-8")
    # Not splitlines(), which also splits at form feeds and other separators inside a line.
    lines = text.split("\n")
    return lines if lines[-1] else lines[:-1]


def load(name: str, threads: int) -> tuple[Any, Any]:
    """The model and its tokenizer. The imports take seconds, so they wait until they are needed."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ProblemError(f"there is no folder {name!r}")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import torch
    import transformers

    torch.set_num_threads(threads)
    library: Any = transformers
    library.logging.disable_progress_bar()
    try:
        model = library.AutoModelForSequenceClassification.from_pretrained(name)
        tokenizer = library.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ProblemError(f"cannot load the model {name!r}: {error}") from None
    if model.config.model_type != "distilbert":
        raise ProblemError(f"{name!r} is a {model.config.model_type} model, not a DistilBERT")
    return model.eval().requires_grad_(False), tokenizer


def serve_stage(
    model: Any, address: str, options: argparse.Namespace, stage: int, name: str | None = None
) -> None:
    """Stage 0 has the embeddings and half of the layers, and stage 1 the rest and the head."""
    import torch

    device = options.device
    on_gpu = device != "cpu"
    if on_gpu:
        mw.warm_up(device)
    torch.set_num_threads(options.threads)
    embeddings, blocks = model.distilbert.embeddings, model.distilbert.transformer.layer
    half = len(blocks) // 2
    layers = blocks[:half] if stage == 0 else blocks[half:]
    head = torch.nn.Sequential(model.pre_classifier, torch.nn.ReLU(), model.classifier)
    for part in (layers, embeddings if stage == 0 else head):
        part.to(device)

    def handle(request: mw.Message) -> list[torch.Tensor]:
        state, mask = (tensor.torch().to(device) for tensor in request.tensors)
        if stage == 0:
            state = embeddings(state)
        padding = (1 - mask[:, None, None, :].to(state.dtype)) * torch.finfo(state.dtype).min
        for layer in layers:
            state = layer(state, padding)
        return [state, mask] if stage == 0 else [head(state[:, 0]).cpu()]

    replica = Replica(
        address,
        stage=stage,
        name=name,
        on_evicted=lambda _: os._exit(EVICTED),
        device=device if on_gpu else None,
    )
    signal.signal(signal.SIGTERM, lambda *_: replica.drain())
    replica.run(handle)


def classify(
    texts: list[str],
    tokenizer: Any,
    limit: int,
    replicas: LocalReplicas,
    pending: deque[mw.Work[mw.Message]],
    options: argparse.Namespace,
) -> Iterator[torch.Tensor]:
    """The logits of each text, in order. It keeps its unfinished requests in `pending`."""
    pool = replicas.pool
    starts = range(0, len(texts), options.batch)
    unsent = deque(starts)
    for done in range(len(starts)):
        while unsent and len(pending) < 256 and pool.status().queued < 4:
            start = unsent.popleft()
            batch = tokenizer(
                texts[start : start + options.batch],
                padding=True,
                truncation=True,
                max_length=limit,
                return_tensors="pt",
            )
            pending.append(pool.submit([batch["input_ids"], batch["attention_mask"]]))
        replicas.replace_and_thaw()
        while not pending[0].wait_for(0.05):
            replicas.replace_and_thaw()
        if options.chaos and done % max(1, len(starts) // 30) == 0:
            replicas.inject_fault()
        yield from pending.popleft().wait().tensor.torch()


def cancel_all(works: deque[mw.Work[mw.Message]]) -> None:
    for work in works:
        work.cancel()


def verify(model: Any, tokenizer: Any, texts: list[str], results: list[torch.Tensor]) -> None:
    """Runs the unsplit model here, on each text by itself."""
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    limit = model.config.max_position_embeddings
    worst, other_labels = 0.0, 0
    for text, logits in zip(tqdm(texts, "verify", disable=None, leave=False), results, strict=True):
        ids = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")["input_ids"]
        expected = model(input_ids=ids).logits[0]
        worst = max(worst, float((expected - logits).abs().nan_to_num(float("inf")).max()))
        other_labels += int(expected.argmax() != logits.argmax())
    print_status(
        f"unsplit model: {other_labels} of {len(texts)} labels differ;"
        f" logits differ by at most {worst:.1e}"
    )
    if other_labels or worst > TOLERANCE:
        raise ProblemError("the pipeline and the unsplit model disagree")


def lead(options: argparse.Namespace) -> None:
    lines = read_lines(options.file)
    # One thread, since a pool of them would not survive the fork.
    model, tokenizer = load(options.model, threads=1)
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    limit = model.config.max_position_embeddings
    texts = [line.strip()[:MAX_CHARACTERS] for line in lines if line.strip()]
    lengths = (len(tokenizer(t, verbose=False)["input_ids"]) for t in texts if len(t) > limit // 4)
    if cut := sum(length > limit for length in lengths):
        print_status(f"{cut} over-long line(s) are judged by their first {limit} tokens")

    results = []
    with ExitStack() as stack:
        # Under chaos, a request can meet many deaths without being their cause.
        attempts = 30 if options.chaos else 3
        pool = stack.enter_context(Pool(options.listen, stages=STAGES, max_attempts=attempts))
        serve = partial(serve_stage, model, pool.address, options)
        replicas = LocalReplicas(pool, serve, STAGES, options.replicas, options.seed)
        stack.enter_context(replicas)
        pending: deque[mw.Work[mw.Message]] = deque()
        stack.callback(cancel_all, pending)  # After an error, closing would finish them first.
        if options.replicas == 0:
            print_status(f"waiting for replicas: --join {pool.address} --stage 0, and --stage 1")
        logits = classify(texts, tokenizer, limit, replicas, pending, options)
        for line in stack.enter_context(tqdm(lines, unit="line", disable=None, leave=False)):
            label = "EMPTY"
            if line.strip():
                results.append(next(logits))
                label = model.config.id2label[int(results[-1].argmax())]
            if sys.stdout.isatty():
                shown = re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", "?", line)
                encoding = sys.stdout.encoding
                tqdm.write(f"{label}\t{shown.encode(encoding, 'replace').decode(encoding)}")
            else:
                sys.stdout.buffer.write(f"{label}\t{line}\n".encode())
                sys.stdout.flush()
        report = replicas.report()
    if options.chaos:
        print_status(report)
    if options.verify:
        verify(model, tokenizer, texts, results)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "file", nargs="?", metavar="FILE", help="UTF-8 text, one item per line; - is standard input"
    )
    add("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    add("--replicas", type=int, default=2, help="to start here for each stage (default: 2)")
    add("--batch", type=int, default=8, help="lines per request (default: 8)")
    add("--threads", type=int, default=1, help="of each replica (default: 1)")
    add("--device", default="cpu", help="of the replicas, such as cuda:0 (default: cpu)")
    add("--chaos", action="store_true", help="kill, freeze and add replicas meanwhile")
    add("--seed", type=int, default=0, help="picks the victims of --chaos")
    add("--verify", action="store_true", help="afterwards, compare with the unsplit model")
    add(
        "--listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="where replicas join; those on other machines need MANYWORLD_TOKEN, as does this",
    )
    add("--join", metavar="HOST:PORT", help="in place of FILE: be one replica of that leader")
    add("--stage", type=int, choices=range(STAGES), help="with --join")
    options = parser.parse_args()
    if (options.file is None) == (options.join is None):
        parser.error("give either FILE or --join")
    if (options.stage is None) != (options.join is None):
        parser.error("--join and --stage go together")
    for name, least in (("replicas", int(options.chaos)), ("batch", 1), ("threads", 1)):
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    return options


def main() -> None:
    options = parse_options()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("manyworld").setLevel(logging.ERROR if options.chaos else logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        if options.join is None:
            lead(options)
        else:
            serve_stage(
                load(options.model, options.threads)[0], options.join, options, options.stage
            )
    except (ProblemError, mw.Error) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)


if __name__ == "__main__":
    main()
