"""The connector in real vLLM servers, against one undivided server: `scripts/test --vllm`."""

import itertools
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import vllm_servers as servers
from vllm_servers import BLOCK_TOKENS, EVEN_MODEL, WATCHDOG, eventually

import manyworld as mw
from manyworld import holds

PREFILLER, EVEN_PREFILLER = "127.0.0.1:29600", "127.0.0.1:29610"
#: Longer than any test waits, so that only a pull or a decline releases a hold.
ENDLESS = 10 * servers.PATIENCE
LEASE = 20 * WATCHDOG
NEW_TOKENS = 12

SHARED = (
    "The following is a page from a travel diary that was kept over many years by a careful "
    "writer, who noted the weather, the food, the people and the prices of every place. "
)
PLACES = ["Lisbon", "Kyoto", "Nairobi", "Oslo", "Lima", "Hanoi", "Cairo", "Quebec"]
PROMPTS = [
    f"{SHARED}Today we reached {place}. {f'The road to {place} was long. ' * n}In {place} we saw"
    for n, place in enumerate(PLACES)
]
salts = (f"salt{n}" for n in itertools.count())


def at_once(function, *lists):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(function, *lists))


def texts(server, salt, params=None, tokens=NEW_TOKENS):
    """All the prompts at once. A new `salt` keeps them from hitting earlier ones' blocks."""

    def ask(prompt, given):
        body = {"max_tokens": tokens, "ignore_eos": True, "kv_transfer_params": given}
        return server.complete(prompt=prompt, cache_salt=salt, **body)["choices"][0]["text"]

    return at_once(ask, PROMPTS, params or [None] * len(PROMPTS))


def prefill(server, salt, prompts=PROMPTS):
    def ask(prompt):
        body = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return server.complete(prompt=prompt, cache_salt=salt, **body)["kv_transfer_params"]

    return at_once(ask, prompts)


def timed(function, *arguments):
    start = time.monotonic()
    return function(*arguments), time.monotonic() - start


def assert_pulled(router, decoder, expected):
    before = decoder.computed_tokens()
    assert texts(router, next(salts)) == expected
    # vLLM computes the last token of a prompt again, to sample the next.
    assert decoder.computed_tokens() - before <= len(PROMPTS)


def assert_recomputed_in_time(what, decoder, expected, *arguments):
    _, recompute = timed(texts, decoder, next(salts))
    before = decoder.computed_tokens()
    answers, seconds = timed(texts, *arguments)
    print(f"{what}: {seconds:.1f} s; watchdog {WATCHDOG} s, recompute {recompute:.1f} s")
    assert answers == expected
    assert decoder.computed_tokens() - before > 4 * BLOCK_TOKENS
    assert seconds < WATCHDOG + 2 * recompute  # Twice, since the load on the machine varies.


def assert_nothing_pinned(*running):
    for server in running:
        eventually(lambda server=server: not server.pinned())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run scripts/test --vllm"
    made = tmp_path_factory.mktemp("vllm")
    servers.write_plugin(made)
    return made


@pytest.fixture(scope="module")
def undivided(folder):
    """Its texts, by their number of tokens."""
    with servers.serve(folder, 8300) as server:
        server.wait_ready()
        return {n: texts(server, next(salts), tokens=n) for n in (NEW_TOKENS, 2 * BLOCK_TOKENS)}


@pytest.fixture
def expected(undivided):
    assert len(set(undivided[NEW_TOKENS])) > 1
    return undivided[NEW_TOKENS]


@pytest.fixture(scope="module")
def trio(folder, undivided):
    allowed = {"producers": [PREFILLER, EVEN_PREFILLER], "pull_timeout": ENDLESS}
    with (
        servers.serve(
            folder, 8100, role="kv_producer", address=PREFILLER, lease=LEASE
        ) as prefiller,
        servers.serve(folder, 8200, role="kv_consumer", **allowed) as decoder,
        servers.route(folder, 8000, prefiller, decoder) as router,
    ):
        yield prefiller.wait_ready(), decoder.wait_ready(), router.wait_ready()


def expiries(prefiller):
    return prefiller.log.count("within its lease")


def test_eight_requests_at_once_give_the_same_text(trio, expected):
    prefiller, decoder, router = trio
    assert_pulled(router, decoder, expected)
    assert_nothing_pinned(prefiller, decoder)
    assert expiries(prefiller) == 0


def test_only_what_the_prefix_cache_lacks_is_pulled(trio, expected):
    prefiller, decoder, router = trio

    def pulled():
        (world,) = mw.fetch_status(PREFILLER, timeout=servers.PATIENCE).worlds
        return sum(route.sent for route in world.peers[0].counters.bytes.values())

    texts(router, next(salts), tokens=1)
    salt, marks, before = next(salts), [pulled()], decoder.computed_tokens()
    for _ in range(2):
        assert texts(router, salt) == expected
        marks.append(pulled())
    block_bytes = 30 * 3 * BLOCK_TOKENS * 2 * 64 * 4
    assert marks[2] - marks[1] < (len(PROMPTS) + 1) * block_bytes < marks[1] - marks[0]
    assert decoder.computed_tokens() - before <= 2 * len(PROMPTS)
    assert_nothing_pinned(prefiller, decoder)
    assert expiries(prefiller) == 0


def test_a_chat_is_streamed(trio):
    _, decoder, router = trio
    chat = {"messages": [{"role": "user", "content": PROMPTS[3]}], "temperature": 0}
    chat["max_completion_tokens"] = NEW_TOKENS
    whole = decoder.fetch("/v1/chat/completions", chat | {"cache_salt": next(salts)})[1]
    before = decoder.computed_tokens()
    stream = router.fetch("/v1/chat/completions", chat | {"stream": True})[1]
    chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == json.loads(whole)["choices"][0]["message"]["content"]
    assert decoder.computed_tokens() - before <= 1


def test_bad_params_are_recomputed(trio, expected):
    prefiller, decoder, _ = trio
    salt = next(salts)
    (good,) = prefill(prefiller, salt, PROMPTS[1:2])
    with socket.create_server(("127.0.0.1", 29650)) as unlisted:
        params = [
            good,  # Another prompt's.
            good | {"manyworld_key": "0" * 32, "remote_block_ids": [[1, 2, 3]]},
            good | {"manyworld_key": ["x"]},
            good | {"manyworld_producer": "127.0.0.1:29650"},
            good | {"manyworld_producer": {"a": 1}},
            good | {"manyworld_producer": EVEN_PREFILLER},  # Allowed, but not running.
            {"do_remote_prefill": True},
            {"do_remote_decode": True},
        ]
        assert texts(decoder, salt, params) == expected
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
    for cause in ("another label", "the key is unknown", "is not a key", "is not one of"):
        assert cause in decoder.log
    assert_nothing_pinned(prefiller, decoder)
    assert expiries(prefiller) == 0


def test_a_rejected_request_releases_its_hold(trio):
    prefiller, decoder, _ = trio
    (params,) = prefill(prefiller, next(salts), PROMPTS[:1])
    eventually(prefiller.pinned)
    body = {"prompt": PROMPTS[0], "max_tokens": 10**6, "kv_transfer_params": params}
    assert decoder.fetch("/v1/completions", body)[0] == 400
    assert_nothing_pinned(prefiller, decoder)
    assert expiries(prefiller) == 0


def test_a_frozen_prefiller(trio, expected):
    prefiller, decoder, router = trio
    salt = next(salts)
    _, recompute = timed(texts, decoder, next(salts))
    params = prefill(prefiller, salt)
    prefiller.signal(signal.SIGSTOP)
    try:
        # At once, while the decoder still takes it for alive.
        answers, seconds = timed(texts, decoder, salt, params)
        print(f"frozen after its answer: {seconds:.1f} s; recompute {recompute:.1f} s")
        assert answers == expected and seconds < WATCHDOG + 2 * recompute
        assert "silent for" in decoder.log
        assert_recomputed_in_time("frozen before", decoder, expected, router, next(salts))

        # A client leaves while its request waits for the pull.
        body = {"prompt": PROMPTS[7], "cache_salt": next(salts), "kv_transfer_params": params[7]}
        assert_nothing_pinned(decoder)
        with decoder.send("/v1/completions", body):
            eventually(decoder.pinned)
        assert_nothing_pinned(decoder)
    finally:
        prefiller.signal(signal.SIGCONT)
    # It has written nothing into the blocks that the decoder has cached since.
    assert_nothing_pinned(prefiller)
    assert texts(decoder, salt) == expected
    assert_pulled(router, decoder, expected)
    assert_nothing_pinned(prefiller, decoder)


def test_a_killed_and_restarted_prefiller(trio, expected):
    prefiller, decoder, router = trio
    first, second = next(salts), next(salts)
    before_kill, before_restart = prefill(prefiller, first), prefill(prefiller, second)
    prefiller.kill()
    assert_recomputed_in_time("killed after", decoder, expected, decoder, first, before_kill)
    assert_recomputed_in_time("killed before", decoder, expected, router, next(salts))
    prefiller.start()
    prefiller.wait_ready()
    unknown = decoder.log.count("the key is unknown")
    assert_recomputed_in_time("restarted", decoder, expected, decoder, second, before_restart)
    assert decoder.log.count("the key is unknown") == unknown + len(PROMPTS)
    assert_pulled(router, decoder, expected)
    assert_nothing_pinned(prefiller, decoder)


def test_a_restarted_decoder_that_has_to_preempt(trio, undivided, expected):
    prefiller, decoder, router = trio
    prefill(prefiller, next(salts), PROMPTS[:1])  # Nobody pulls this one.
    decoder.kill()
    assert router.fetch("/v1/completions", {"prompt": [PROMPTS[0]]})[0] == 503
    decoder.start("--num-gpu-blocks-override=26")
    decoder.wait_ready()
    assert_pulled(router, decoder, expected)
    assert texts(router, next(salts), tokens=2 * BLOCK_TOKENS) == undivided[2 * BLOCK_TOKENS]
    assert decoder.metric("num_preemptions_total") > 0
    assert_nothing_pinned(prefiller, decoder)
    assert expiries(prefiller) > 0


def test_tensor_parallelism_of_two(folder):
    split = {"model": EVEN_MODEL}
    flags = ("--tensor-parallel-size=2", "--distributed-executor-backend=mp")
    as_producer = {"role": "kv_producer", "address": EVEN_PREFILLER, "lease": ENDLESS}
    as_consumer = {"role": "kv_consumer", "producers": [EVEN_PREFILLER], "pull_timeout": ENDLESS}
    with (
        servers.serve(folder, 8101, *flags, **split, **as_producer) as prefiller,
        servers.serve(folder, 8201, *flags, **split, **as_consumer) as decoder,
        servers.route(folder, 8001, prefiller, decoder) as router,
    ):
        for server in (prefiller, decoder, router):
            server.wait_ready()
        own = texts(decoder, next(salts))
        assert_pulled(router, decoder, own)
        assert_nothing_pinned(prefiller, decoder)

        # A stranger to its layout is refused, and told what it is.
        with (
            holds.Consumer(np.zeros((1, 1)), timeout=WATCHDOG) as other,
            pytest.raises(mw.MismatchError) as refusal,
        ):
            other.pull(EVEN_PREFILLER, holds.new_key(), [0]).wait()
        for fact in ("distilgpt2", "CPU_ATTN", "'block_size' is 32", "'kv_cache_layout' is \"L"):
            assert fact in str(refusal.value)

        salt = next(salts)
        params = prefill(prefiller, salt)
        prefiller.kill()
        assert_recomputed_in_time("split and killed", decoder, own, decoder, salt, params)
        assert_nothing_pinned(decoder)


def test_what_is_not_supported_is_refused_by_name(folder):
    settings = {"role": "kv_producer", "address": EVEN_PREFILLER, "model": EVEN_MODEL}
    flags = ("--pipeline-parallel-size=2", "--distributed-executor-backend=mp")
    with servers.serve(folder, 8102, *flags, **settings) as server:
        eventually(lambda: server.process.poll() is not None)
        assert "ManyworldConnector does not support pipeline parallelism" in server.log
