"""examples/chat_server.py and engine_streams.py, with the real model and OpenAI's own client.

MANYWORLD_FULL_CHAOS=1 gives the test of chaos its full length.
"""

import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

for package in ("transformers", "starlette", "uvicorn"):
    pytest.importorskip(package)
openai = pytest.importorskip("openai")

import torch  # noqa: E402

import chat_model  # noqa: E402
import chat_protocol  # noqa: E402
import manyworld as mw  # noqa: E402
from chat_support import EXAMPLES, MODEL, PATIENCE, Program, Reference, fetch, user  # noqa: E402
from chat_text import Answer  # noqa: E402

FULL = bool(os.environ.get("MANYWORLD_FULL_CHAOS"))
COMPLETIONS = "/v1/chat/completions"
IDS = {"return_token_ids": True}
STORY = user("Tell me a long story about an old ship.")
CHATS = [
    STORY,
    user("Explain in detail how a bicycle works."),
    user("Write a Python function that sorts a list, and explain it."),
    user("List twenty fruits, and describe each."),
    user("Write a long essay about the café culture of Orléans."),
    user("Explain step by step how rain forms, and why some clouds bring snow or hail instead."),
    [{"role": "system", "content": "You are a pirate."}, *user("Describe your longest voyage.")],
    [
        *user("I am Ada."),
        {"role": "assistant", "content": "Hello!"},
        *user("Write a detailed travel plan for my week in Rome."),
    ],
]


@pytest.fixture(scope="module")
def reference():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Reference()
    torch.set_num_threads(threads)


def complete(leader, messages=STORY, **options):
    """The text, the tokens and the reason for finishing. It is greedy unless told otherwise."""
    options = {"model": MODEL, "temperature": 0, "extra_body": IDS} | options
    result = leader.client.chat.completions.create(messages=messages, **options)
    if not options.get("stream"):
        (choice,) = result.choices
        assert result.usage.completion_tokens == len(choice.token_ids)
        return choice.message.content, choice.token_ids, choice.finish_reason
    return gather(result)


def gather(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert not any(choice.finish_reason for choice in choices[:-1])
    text = "".join(choice.delta.content or "" for choice in choices)
    return text, [token for c in choices for token in c.token_ids], choices[-1].finish_reason


def test_stages_give_the_unsplit_logits_for_chats_of_different_lengths(reference):
    stages = [chat_model.Stage(reference.model, stage, 2) for stage in range(2)]
    prompts = [torch.tensor(reference.prompt(messages)) for messages in CHATS[5:]]
    caches = [[{} for _ in prompts] for _ in stages]
    # In one pass: a first step, several tokens after others, and a single token.
    for cuts in ([slice(0, 9), slice(0, -1)], [slice(9, None), slice(-1, None), slice(0, None)]):
        values = [prompt[cut] for prompt, cut in zip(prompts, cuts, strict=False)]
        for stage, own in zip(stages, caches, strict=True):
            values = stage(values, own[: len(values)])
    for messages, logits in zip(CHATS[5:], values, strict=True):
        torch.testing.assert_close(logits, reference.logits(messages, [0])[0], atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0]),
        ({"temperature": 5e-324}, [0, 1, 0]),
        ({"temperature": 0}, [0, 1, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, shares):
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    draws = [n / 500 for n in range(500)] + [1 - 2**-53]
    tokens = torch.cat([chat_model.sample(logits, draw=draw, **options) for draw in draws])
    counts = tokens.bincount(minlength=3).tolist()
    assert [count / len(draws) for count in counts] == pytest.approx(shares, abs=0.005)
    assert [count > 0 for count in counts] == [share > 0 for share in shares]


@pytest.mark.parametrize(
    ("text", "stops", "expected", "reason"),
    [
        ("naïve 🦜 と鸚鵡 , isn't it ?", [], "naïve 🦜 と鸚鵡 , isn't it ?", "length"),
        ("one two three four", ["o thr", "four"], "one tw", "stop"),
        ("one two three four", ["three", "two three"], "one ", "stop"),
        ("one two three four", ["two x", "four!"], "one two three four", "length"),
        ("a 🦜 b", ["🦜"], "a ", "stop"),
        ("one two<|im_end|>", ["two!"], "one two", "stop"),
    ],
)
def test_text_comes_in_whole_characters_up_to_a_stop(reference, text, stops, expected, reason):
    tokens = reference.tokenizer.encode(text)
    answer = Answer(reference.tokenizer, {reference.tokenizer.eos_token_id}, stops, len(tokens))
    pieces = [answer.add(token) for token in tokens if not answer.finish_reason]
    assert ("".join(pieces), answer.finish_reason) == (expected, reason)
    assert pieces[0]


def test_a_character_that_is_cut_off_is_replaced(reference):
    tokens = reference.tokenizer.encode("a🦜")[:-1]
    answer = Answer(reference.tokenizer, set(), [], len(tokens))
    assert "".join(map(answer.add, tokens)) == "a\ufffd"


def test_an_error_is_the_last_event_of_a_stream():
    ask = chat_protocol.ChatRequest(model=MODEL, messages=STORY, stream=True)

    async def pieces():
        yield "Once"
        raise mw.TimeoutError("no replica")

    async def read():
        response = await chat_protocol.respond(ask, 1, Answer(None, set(), [], 9), pieces())
        return [json.loads(event.removeprefix("data: ")) async for event in response.body_iterator]

    first, last = asyncio.run(read())
    assert first["choices"][0]["delta"]["content"] == "Once"
    assert (last["error"]["type"], last["error"]["message"]) == ("server_error", "no replica")


def test_eight_chats_get_the_greedy_tokens_under_chaos(reference):
    limit, every, least = (128, 20, 20) if FULL else (16, 16, 4)
    with Program("--port=0", "--chaos", f"--chaos-every={every}") as leader:
        assert [model.id for model in leader.client.models.list()] == [MODEL]

        def chat(number):
            return complete(leader, CHATS[number], max_tokens=limit, stream=number % 4 > 0)

        with ThreadPoolExecutor(len(CHATS)) as threads:
            answers = list(threads.map(chat, range(len(CHATS))))
        steps, passes = (leader.metric(f"manyworld_pool_batch_size_{s}") for s in ("sum", "count"))
        leader.process.send_signal(signal.SIGINT)
        assert leader.wait() == 0
    report = re.search(r"(\d+) killed, (\d+) frozen, (\d+) added; .* (\d+) replays", leader.log)
    killed, frozen, added, replays = map(int, report.groups())
    assert killed + frozen >= least and min(killed, frozen, added, replays) > 0
    assert re.search(r"^  frozen: stage[01]-replica\d+", leader.log, re.MULTILINE)
    assert "Traceback" not in leader.log
    assert steps > passes

    ties = 0
    for messages, (text, tokens, reason) in zip(CHATS, answers, strict=True):
        own_ties = reference.check_greedy(messages, tokens, limit)
        assert text == reference.text(tokens)
        assert reason == ("stop" if tokens[-1] == reference.tokenizer.eos_token_id else "length")
        if FULL and not own_ties:
            assert tokens == reference.generate(messages, limit)
        ties += own_ties
    counts = [len(tokens) for _, tokens, _ in answers]
    print(f"{counts} tokens, of which {ties} differ at a tie; {steps / passes:.1f} steps a pass")


def test_an_engine_resumes_its_stream_after_a_kill_and_a_freeze(reference):
    command = [sys.executable, EXAMPLES / "engine_streams.py", STORY[0]["content"], "--chaos"]
    command += ["--temperature=0", "--max-tokens=36"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    assert result.stdout == reference.text(reference.generate(STORY, 36)) + "\n"
    assert re.search(r"[12] killed, 1 frozen, 1 added; [1-9]\d* retries", result.stderr)


@pytest.fixture(scope="module")
def apart():
    """Two leaders, and a replica of each stage that serves both. Each leader may hold two chats."""
    with contextlib.ExitStack() as stack:
        leaders = [stack.enter_context(Program("--port=0", "--replicas=0")) for _ in range(2)]
        join = ["--join", *(leader.pool_address for leader in leaders), "--max-chats=4"]
        replicas = [stack.enter_context(Program(*join, f"--stage={stage}")) for stage in range(2)]
        for leader in leaders:
            leader.until(lambda leader=leader: leader.probe("/readyz")[0] == 200)
        yield leaders, replicas
    assert not any("Traceback" in program.log for program in leaders + replicas)


@pytest.fixture
def leader(apart):
    return apart[0][0]


def test_an_answer_has_openai_s_fields(leader, reference):
    messages = user("What is the capital of France?")
    ask = {"model": MODEL, "messages": messages, "temperature": 0, "max_completion_tokens": 40}
    whole = leader.client.chat.completions.create(**ask, n=1, stop=None, presence_penalty=0.0)
    (choice,) = whole.choices
    assert (whole.object, whole.model, choice.finish_reason) == ("chat.completion", MODEL, "stop")
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert whole.usage.prompt_tokens == len(reference.prompt(messages))
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    ask["messages"] = user([{"type": "text", "text": messages[0]["content"]}])
    with leader.client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as s:
        streamed = s.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage == whole.usage
    assert leader.client.models.retrieve(MODEL).id == MODEL

    again = [*messages, choice.message.model_dump(), *user("And of Italy?")]
    assert complete(leader, again, stop=" ", stream=True)[::2] == ("The", "stop")


def test_a_seed_gives_the_same_sample_at_each_leader(apart):
    leaders, _ = apart
    first, same, other = (
        complete(leaders[number], temperature=1.5, top_p=0.95, seed=seed, max_tokens=5)
        for number, seed in [(0, 1), (1, 1), (1, 2)]
    )
    assert first == same != other


def test_a_prompt_of_several_steps(leader, reference):
    messages = user("The ship sailed on. " * 50 + "What sailed?")
    assert len(reference.prompt(messages)) > 256
    reference.check_greedy(messages, complete(leader, messages, max_tokens=3)[1], 3)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (b"", 400, "Invalid JSON"),
        (b"\xff{", 400, "Invalid JSON"),
        (b"[" * 10_000, 400, "Invalid JSON"),
        (b"[]", 400, "the body"),
        (b" " * (2**20 + 1), 400, "longer than"),
        ({"messages": user("\ud800")}, 400, "Invalid JSON"),
        ({"model": None}, 400, "model: Field required"),
        ({"messages": []}, 400, "messages"),
        ({"messages": user(5)}, 400, "messages.0.content"),
        ({"messages": user([{"type": "image_url"}])}, 400, "messages.0.content.0"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "messages.0.role"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ""}, 400, "stop"),
        ({"n": 2}, 400, "n: "),
        ({"logprobs": True}, 400, "logprobs"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"tools": [{}]}, 400, "tools: not supported"),
        ({"messages": user("ship " * 9000), "stream": True}, 400, "context has 8192 tokens"),
        ({"max_tokens": 8192}, 400, "context has 8192 tokens"),
        ({"model": "other"}, 404, "no model 'other'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_named(leader, change, status, cause):
    good = {"model": MODEL, "messages": STORY}
    body = change if isinstance(change, bytes) else json.dumps(good | change)
    code, text = fetch(leader.address, COMPLETIONS, body)
    error = json.loads(text)["error"]
    assert (code, error["type"]) == (status, "invalid_request_error")
    assert cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_bad_http_is_refused(leader):
    for path, status in [("/v1/other", 404), ("/v1/models/other", 404), (COMPLETIONS, 405)]:
        code, text = fetch(leader.address, path)
        assert (code, list(json.loads(text))) == (status, ["error"])
    host, port = leader.address.split(":")
    with socket.create_connection((host, port), PATIENCE) as connection:
        connection.sendall(b"not http\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    with socket.create_connection((host, port), PATIENCE) as connection:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n"
        connection.sendall(head.encode() + b"{")


@contextlib.contextmanager
def long_chat(leader, stream):
    """One whose client goes when the block ends."""
    ask = {"model": MODEL, "messages": STORY, "temperature": 0, "stream": stream}
    with contextlib.closing(http.client.HTTPConnection(leader.address)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(ask))
        yield


def test_chats_are_limited_and_stop_when_their_clients_go(apart, leader):
    def held():
        return [replica.metric("manyworld_replica_conversations") for replica in apart[1]]

    leader.until(lambda: held() == [0, 0])
    with long_chat(leader, stream=False), long_chat(leader, stream=True):
        leader.until(lambda: held() == [2, 2])
        with pytest.raises(openai.RateLimitError, match="conversations"):
            complete(leader, max_tokens=1, stream=True)
        before = leader.metric("manyworld_pool_requests_total")
    leader.until(lambda: held() == [0, 0])
    # Left alone, each would go on for hundreds of tokens.
    assert leader.metric("manyworld_pool_requests_total") - before < 50
    assert leader.metric("manyworld_pool_conversations") == 0


def test_sigterm_finishes_the_open_chats(apart, reference):
    leaders, replicas = apart
    chunks = leaders[1].client.chat.completions.create(
        model=MODEL, messages=STORY, temperature=0, max_tokens=12, stream=True, extra_body=IDS
    )
    # The chat cannot end while a stage stands still.
    replicas[0].process.send_signal(signal.SIGSTOP)
    try:
        leaders[1].process.terminate()
        leaders[1].until(lambda: "drain" in leaders[1].probe("/readyz")[1])
    finally:
        replicas[0].process.send_signal(signal.SIGCONT)
    reference.check_greedy(STORY, gather(chunks)[1], 12)
    assert leaders[1].wait() == 0

    assert complete(leaders[0], max_tokens=1)[2] == "length"
    for replica in replicas:
        replica.process.terminate()
    assert [replica.wait() for replica in replicas] == [0, 0]
    leaders[0].until(lambda: leaders[0].probe("/readyz")[0] == 503)
