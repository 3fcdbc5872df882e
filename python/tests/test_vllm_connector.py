"""The vLLM connector's two halves, driven as vLLM would but without it. tests/vllm/ has vLLM."""

import contextlib
import logging
import pickle
import re
import socket
import sys
from types import SimpleNamespace as Fields

import numpy as np
import pytest

import manyworld as mw
from manyworld.vllm._scheduler import SchedulerHalf
from manyworld.vllm._settings import layout_of, read_settings, refuse_unsupported
from manyworld.vllm._worker import WorkerHalf, pools_of
from support import PATIENCE, eventually

BLOCK_TOKENS = 4
LOG = logging.getLogger("connector")
PREFILL = {"do_remote_decode": True}


def configs(role="kv_both", ranks=1, model="model", block_tokens=BLOCK_TOKENS, **settings):
    """The parts of a VllmConfig and a KVCacheConfig that the connector reads."""
    single = ("pipeline", "data", "decode_context", "prefill_context")
    config = Fields(
        kv_transfer_config=Fields(
            kv_role=role,
            is_kv_producer=role != "kv_consumer",
            is_kv_consumer=role != "kv_producer",
            kv_connector_extra_config=settings,
            enable_kv_checksum=False,
        ),
        parallel_config=Fields(
            tensor_parallel_size=ranks, **{f"{kind}_parallel_size": 1 for kind in single}
        ),
        model_config=Fields(
            model=model, dtype=np.dtype("f4"), hf_overrides={}, enable_sleep_mode=False
        ),
        cache_config=Fields(cache_dtype="auto"),
        speculative_config=None,
    )
    config.model_config.revision = config.model_config.quantization = None
    manager = Fields(manager_cls=type("FullAttentionManager", (), {}))
    group = Fields(manager_config=manager, block_size=block_tokens)
    return config, Fields(kv_cache_groups=[group], kv_cache_layout="LBHNC")


def request(name, tokens, params, **others):
    fields = {"lora_request": None, "cache_salt": None, "mm_features": [], "prompt_embeds": None}
    return Fields(
        request_id=name,
        prompt_token_ids=list(range(tokens)),
        num_prompt_tokens=tokens,
        num_computed_tokens=tokens,
        kv_transfer_params=params,
        resumable=False,
        **fields | others,
    )


class Engine:
    """A scheduler and its workers. Block b of rank r holds `100 * r + b`, or -1 in a decoder."""

    def __init__(self, role, ranks, **settings):
        config, cache = configs(role, ranks, timeout=PATIENCE, **settings)
        self.settings = read_settings(config)
        self.scheduler = SchedulerHalf(self.settings, BLOCK_TOKENS, LOG)
        self.pools = np.arange(16.0)[None, :, None] + 100 * np.arange(ranks)[:, None, None]
        if role == "kv_consumer":
            self.pools[:] = -1
        layout = layout_of(config, cache, self.settings)
        self.workers = [
            WorkerHalf(self.settings, rank, [pool], layout, LOG)
            for rank, pool in enumerate(self.pools)
        ]
        self.released, self.ended, self.failed = [], [], []

    def close(self):
        for worker in self.workers:
            worker.close()

    def step(self):
        plan = pickle.dumps(self.scheduler.take_plan())
        for worker in self.workers:
            worker.start_holds(pickle.loads(plan))
            worker.start_pulls(pickle.loads(plan))
            for reported, ids in zip(
                (self.released, self.ended, self.failed), worker.report(), strict=True
            ):
                reported += ids
        ranks = len(self.workers)
        self.scheduler.pulls_ended({each for each in self.ended if self.ended.count(each) == ranks})

    def step_until(self, reported, name):
        """Until every worker has reported it. vLLM would stop at a second report."""
        eventually(lambda: self.step() or reported.count(name) >= len(self.workers))
        self.step()
        assert reported.count(name) == len(self.workers)

    def prefill(self, name, tokens, blocks, **others):
        """The workers learn of the hold only in the next step."""
        asked = request(name, tokens, PREFILL, **others)
        self.scheduler.add(asked)
        self.step()
        return self.scheduler.finished(asked, blocks, completed=True)

    def decode(self, asked, blocks, local_tokens=0):
        self.scheduler.add(asked)
        tokens = self.scheduler.tokens_to_pull(asked, local_tokens)
        self.scheduler.allocated(asked, blocks, tokens)
        self.step()
        return tokens


@pytest.fixture
def engines(stack):
    def free_address():
        # It stays bound, so that no other test takes the port.
        bound = stack.enter_context(socket.socket())
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{bound.getsockname()[1]}"

    def make(ranks=1, prefillers=1, lease=10 * PATIENCE, **decoder):
        addresses = [[free_address() for _ in range(ranks)] for _ in range(prefillers)]
        made = [Engine("kv_producer", ranks, address=each, lease=lease) for each in addresses]
        made.append(Engine("kv_consumer", ranks, producers=addresses, **decoder))
        return [stack.enter_context(contextlib.closing(engine)) for engine in made]

    return make


def test_only_the_class_needs_vllm():
    assert "manyworld.vllm" in sys.modules and "vllm" not in sys.modules


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_pulls_what_its_prefix_cache_lacks(engines, ranks):
    first, second, decoder = engines(ranks, prefillers=2)
    a = request("a", 13, first.prefill("A", 13, [9, 8, 7, 6, 5]))
    b = request("b", 8, second.prefill("B", 8, [3, 4]) | {"remote_block_ids": [[0, 1]]})
    assert decoder.decode(a, [1, 2, 3, 4], local_tokens=4) == 9
    assert decoder.decode(b, [10, 11]) == 8
    assert decoder.ended == []  # The asks have come before the holds.
    first.step_until(first.released, "A")
    second.step_until(second.released, "B")
    for name in "ab":
        decoder.step_until(decoder.ended, name)
    assert decoder.failed == []
    for rank, pool in enumerate(decoder.pools):
        written = {n: value - 100 * rank for n, (value,) in enumerate(pool) if value != -1}
        assert written == {2: 8, 3: 7, 4: 6, 10: 3, 11: 4}

    # After pre-emption it is computed locally.
    assert decoder.scheduler.tokens_to_pull(a, 0) == 0
    decoder.scheduler.allocated(a, [5, 6, 7, 8], 0)
    assert decoder.scheduler.finished(a, [5, 6, 7, 8], completed=True) is None
    assert not decoder.scheduler.has_plan()


@pytest.mark.parametrize("why", ["local hit", "aborted early", "aborted in its pull", "embeddings"])
def test_a_hold_that_is_not_needed_is_declined(engines, why):
    prefiller, decoder = engines()
    asked = request("a", 9, prefiller.prefill("A", 9, [1, 2, 3]))
    if why == "local hit":
        assert decoder.decode(asked, [4, 5, 6], local_tokens=8) == 0
    elif why == "embeddings":
        asked.prompt_embeds = object()
        assert decoder.decode(asked, [4, 5, 6]) == 0
    elif why == "aborted early":
        decoder.scheduler.add(asked)
    else:
        decoder.decode(asked, [4, 5, 6])
    assert decoder.scheduler.finished(asked, [], completed=False) is None
    if why == "aborted in its pull":
        decoder.step_until(decoder.ended, "a")  # Or vLLM would never free its blocks.
    decoder.step()
    prefiller.step_until(prefiller.released, "A")
    assert len(decoder.ended) == (why == "aborted in its pull") and (decoder.pools == -1).all()


def test_a_prefill_that_is_aborted_or_never_pulled_pins_nothing(engines):
    prefiller, _ = engines(lease=0.01)
    prefiller.scheduler.add(aborted := request("A", 9, PREFILL))
    assert prefiller.scheduler.finished(aborted, [1], completed=False) is None
    prefiller.prefill("B", 4, [2])
    prefiller.step_until(prefiller.released, "B")
    assert prefiller.released == ["B"] and prefiller.workers[0].producer.held == 0


@pytest.mark.parametrize(
    ("decoder_has", "request_has", "cause"),
    [
        ({"model": "other"}, {}, "mismatch: .*'model' is .model@main. at the producer"),
        ({"block_tokens": 8}, {}, "mismatch: .*'block_size' is 4 at the producer and 8"),
        ({}, {"prompt_token_ids": [7] * 8}, "another label"),
        ({}, {"cache_salt": "other"}, "another label"),
        ({}, {"lora_request": Fields(lora_name="other")}, "another label"),
        ({}, {"mm_features": [Fields(identifier="a", mm_position=Fields(offset=0))]}, "label"),
    ],
)
def test_blocks_of_something_else_fail_the_load(engines, caplog, decoder_has, request_has, cause):
    prefiller, decoder = engines(**decoder_has)
    asked = request("a", 8, prefiller.prefill("A", 8, [1, 2]))
    vars(asked).update(request_has)
    prefiller.step()
    decoder.decode(asked, [3, 4])
    decoder.step_until(decoder.failed, "a")
    assert decoder.ended == ["a"] and (decoder.pools == -1).all()
    assert re.search(cause, caplog.text)
    prefiller.step_until(prefiller.released, "A")


def test_an_unknown_key_or_bad_blocks_fail_the_load(engines, caplog):
    prefiller, decoder = engines()
    params = prefiller.prefill("A", 8, [1, 2])
    decoder.decode(request("unknown", 8, params | {"manyworld_key": "0" * 32}), [3, 4])
    decoder.decode(request("repeated", 8, params), [5, 5])
    for name in ("unknown", "repeated"):
        decoder.step_until(decoder.failed, name)
    assert sorted(decoder.ended) == ["repeated", "unknown"] and (decoder.pools == -1).all()
    assert "not_held" in caplog.text and "repeats 5" in caplog.text


def test_a_client_cannot_make_it_dial_or_forge_a_line(engines, caplog):
    prefiller, decoder = engines()
    good = prefiller.prefill("A", 8, [1, 2])
    changes = [{"manyworld_producer": bad} for bad in ("127.0.0.1:1\nforged", [], None, 5, True)]
    changes += [{"manyworld_key": bad} for bad in ("", good["manyworld_key"] + "\n", {}, 5, True)]
    for params in [*(good | change for change in changes), "text", None, PREFILL]:
        asked = request("a\nforged", 8, params)
        assert decoder.decode(asked, [3, 4]) == 0
        assert decoder.scheduler.finished(asked, [3, 4], completed=True) is None
    assert decoder.workers[0].consumer.manager.status().worlds == []
    assert len(caplog.text.splitlines()) == len(changes)
    assert prefiller.decode(request("b", 8, good), [3, 4]) == 0


def test_each_rank_takes_the_next_port():
    settings = read_settings(
        configs(ranks=2, address="[::1]:70", producers=["a:1", ["b:2", "c:9"]])[0]
    )
    assert settings.addresses == ["[::1]:70", "[::1]:71"]
    assert settings.producers == {"a:1": ["a:1", "a:2"], "b:2": ["b:2", "c:9"]}


@pytest.mark.parametrize(
    ("role", "settings", "cause"),
    [
        ("kv_producer", {}, 'needs "address"'),
        ("kv_consumer", {"producers": []}, 'needs "producers"'),
        ("kv_consumer", {"producers": ["a:1"], "address": "a:2"}, 'no use for "address"'),
        ("kv_consumer", {"producers": "a:1"}, "give a list"),
        ("kv_consumer", {"producers": [["a:1", "a:2"]]}, "2 addresses for 1 ranks"),
        ("kv_producer", {"address": "a:0"}, "HOST:PORT"),
        ("kv_producer", {"address": "0.0.0.0:1"}, "can dial"),
        ("kv_producer", {"address": "a:1", "lease": "5"}, "number of seconds"),
        ("kv_producer", {"address": "a:1", "leese": 5}, "'leese' is unknown"),
    ],
)
def test_bad_settings_are_named(role, settings, cause):
    with pytest.raises(mw.InvalidArgumentError, match=cause):
        read_settings(configs(role, **settings)[0])


def test_what_is_not_supported_is_refused_by_name():
    config, cache = configs()
    refuse_unsupported(config, cache)
    config.parallel_config.data_parallel_size = 2
    config.speculative_config = object()
    cache.kv_cache_groups.append(Fields(manager_config=Fields(manager_cls=type("Mamba", (), {}))))
    with pytest.raises(mw.UnavailableError, match=r"data par.*speculative.*2 KV cache gr.*Mamba"):
        refuse_unsupported(config, cache)


def test_a_pool_has_the_schedulers_blocks_in_the_order_of_memory():
    torch = pytest.importorskip("torch")
    # Two kernel blocks in each of three, with the tokens outside the heads.
    memory = torch.arange(6 * 4 * 2 * 5).reshape(6, 4, 2, 5)
    (pool,) = pools_of([memory.transpose(1, 2)] * 2, 3)
    assert pool.is_contiguous() and torch.equal(pool[1], memory[2:4])
    with pytest.raises(mw.UnavailableError, match="not 4 blocks"):
        pools_of([memory], 4)
