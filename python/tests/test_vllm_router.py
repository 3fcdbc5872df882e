"""examples/vllm_router.py, in front of servers that only note what they are asked."""

import argparse
import asyncio
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2 as httpx
import pytest
from starlette.requests import Request
from starlette.testclient import TestClient

from support import PATIENCE, eventually
from vllm_router import Router

PARAMS = {"do_remote_prefill": True, "manyworld_key": "key"}
PATH = "/v1/completions"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.stuck in ("server", "stream"):
            self.rfile.read()
            return
        self.send_response(self.server.status)
        self.send_header("Retry-After", "3")
        self.end_headers()

    def do_POST(self):
        self.server.ids.append(self.headers["X-Request-Id"])
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.server.stuck == "stream":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\ndata: first\n\n")
        if self.server.stuck:
            self.rfile.read()
            self.server.aborted.set()
            return
        self.do_GET()
        self.wfile.write(self.server.answer.encode())


@pytest.fixture
def serve(stack):
    def start(status=200, answer=None, stuck=""):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.bodies, server.ids, server.aborted = [], [], threading.Event()
        server.status, server.stuck = status, stuck
        server.answer = answer or json.dumps({"kv_transfer_params": PARAMS})
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return server

    return start


def route(prefillers, decoders, **limits):
    prefill, decode = (
        [f"http://127.0.0.1:{getattr(each, 'socket', each).getsockname()[1]}" for each in servers]
        for servers in (prefillers, decoders)
    )
    options = dict.fromkeys(("timeout", "decode_health_timeout"), PATIENCE)
    options |= dict.fromkeys(("prefill_timeout", "decode_timeout"), 10 * PATIENCE)
    router = Router(argparse.Namespace(prefill=prefill, decode=decode, **options | limits))
    router.client.timeout = PATIENCE  # So that only `/health` is impatient.
    client = TestClient(router.app())
    client.router = router
    return client


def test_a_prompt_is_prefilled_and_then_decoded(serve):
    prefiller, decoder = serve(), serve()
    body = {"prompt": "a", "max_tokens": 9, "stream": True, "kv_transfer_params": {"own": 1}}
    with route([prefiller], [decoder]) as client:
        assert client.post(PATH, json=body).status_code == 200
        assert client.post(PATH, json=body | {"prompt": ["a", "b"]}).status_code == 200
        for bad in ("[", "[]", "[" * 10**5, '{"a": NaN}', '{"a": 1e999}', r'{"a": "\ud83d"}'):
            assert client.post(PATH, content=bad).status_code == 400
    asked = {"prompt": "a", "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    assert prefiller.bodies == [asked]
    assert [each.get("kv_transfer_params") for each in decoder.bodies] == [PARAMS, None]


def test_a_frozen_prefiller_and_a_dead_decoder_are_passed_over(serve):
    with socket.create_server(("127.0.0.1", 0)) as frozen, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        decoder = serve()
        with route([frozen], [decoder, dead], timeout=0.5) as client:
            assert client.post(PATH, json={"prompt": "a"}).status_code == 200
    assert decoder.bodies == [{"prompt": "a", "kv_transfer_params": None}]


@pytest.mark.parametrize("answer", ["[]", "{}", "no", '{"kv_transfer_params": {"a": NaN}}'])
def test_a_prefiller_that_answers_nonsense_is_done_without(serve, answer):
    decoder = serve()
    with route([serve(answer=answer)], [decoder]) as client:
        assert client.post(PATH, json={"prompt": "a"}).status_code == 200
    assert decoder.bodies == [{"prompt": "a", "kv_transfer_params": None}]


@pytest.mark.parametrize(("stuck", "limit"), [("server", "timeout"), ("engine", "prefill_timeout")])
def test_a_frozen_prefiller_gets_no_request_until_it_answers(serve, stuck, limit):
    prefiller, decoder = serve(stuck=stuck), serve()
    with route([prefiller], [decoder], **{limit: 0.3}) as client:
        for prompt in ("first", "second"):
            assert client.post(PATH, json={"prompt": prompt}).status_code == 200
        assert "second" not in [each["prompt"] for each in prefiller.bodies]
        prefiller.stuck = ""
        setattr(client.router.options, limit, PATIENCE)
        eventually(lambda: not client.router.frozen)
        client.post(PATH, json={"prompt": "third"})
    assert [each["kv_transfer_params"] for each in decoder.bodies] == [None, None, PARAMS]


def test_a_frozen_decoder_is_passed_over_until_it_answers(serve):
    decoder, frozen = serve(), serve(stuck="server")
    with route([serve()], [decoder, frozen], decode_health_timeout=0.2) as client:
        pass_over = client.router.pass_over

        def pass_over_and_be_patient(*arguments):
            client.router.options.decode_health_timeout = PATIENCE
            pass_over(*arguments)

        client.router.pass_over = pass_over_and_be_patient
        for prompt in "abc":
            assert client.post(PATH, json={"prompt": prompt}).status_code == 200
    assert {each["prompt"] for each in frozen.bodies} <= {"a"}
    assert [each["kv_transfer_params"] for each in decoder.bodies] == [PARAMS] * 3


def test_a_decoder_whose_engine_is_frozen_fails_the_request_and_is_used_once_it_answers(serve):
    decoder = serve(stuck="engine")
    with route([], [decoder], decode_timeout=0.1, prefill_timeout=0.3) as client:
        assert [client.post(PATH, json={}).status_code for _ in range(2)] == [504, 503]
        decoder.stuck = ""
        client.router.options.decode_timeout = PATIENCE
        eventually(lambda: not client.router.frozen)
        assert client.post(PATH, json={}).status_code == 200


@pytest.mark.parametrize(
    ("limit", "error"),
    [("decode_health_timeout", httpx.TimeoutException), ("decode_timeout", TimeoutError)],
)
def test_a_stream_is_broken_off_when_its_decoder_freezes(serve, limit, error):
    decoder = serve(stuck="stream")
    router = route([serve()], [decoder]).router

    async def read():
        scope = {"type": "http", "method": "POST", "path": PATH, "headers": []}
        chunks = (await router.ask_decoders("POST", Request(scope), json={})).body_iterator
        assert await anext(chunks) == b"data: first\n\n"
        setattr(router.options, limit, 0.1)
        with pytest.raises(error):
            await anext(chunks)
        assert router.frozen
        assert await asyncio.to_thread(decoder.aborted.wait, PATIENCE)

    asyncio.run(read())


def test_a_decoder_that_drains_is_not_taken_for_frozen(serve):
    router = route([], [serve()]).router
    url, refusals = router.decoders[0], []

    async def refuse(url, timeout):
        refusals.append(url)
        raise httpx.ConnectError("refused")

    async def slow_step():
        await asyncio.to_thread(eventually, lambda: len(refusals) > 1)
        return "answer"

    router.client.get, router.options.decode_health_timeout = refuse, 0.01
    assert asyncio.run(router.from_decoder(url, [], slow_step())) == "answer"


def test_a_busy_decoder_is_passed_over_and_headers_are_passed_on(serve):
    prefiller, busy, decoder = serve(), serve(503), serve()
    with route([prefiller], [decoder, busy]) as client:
        assert client.post(PATH, json={}, headers={"X-Request-Id": "7"}).status_code == 200
        assert prefiller.ids == busy.ids == decoder.ids == ["7"]
        assert [client.get(path).status_code for path in ("/health", "/v1/models")] == [200, 200]
        decoder.status = 503
        for answer in (client.post(PATH, json={}), client.get("/health")):
            assert (answer.status_code, answer.headers["Retry-After"]) == (503, "3")


@pytest.mark.parametrize("step", [0, 1])
def test_a_client_that_leaves_aborts_its_request(serve, step):
    prefiller, decoder = servers = serve(), serve()
    servers[step].stuck = "engine"
    messages = [{"type": "http.request", "body": b"{}"}]

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(eventually, lambda: servers[step].bodies)
        return {"type": "http.disconnect"}

    async def leave():
        scope = {"type": "http", "method": "POST", "path": PATH, "headers": []}
        app = route([prefiller], [decoder]).app
        await asyncio.wait_for(app(scope, receive, asyncio.Queue().put), PATIENCE / 2)
        assert await asyncio.to_thread(servers[step].aborted.wait, PATIENCE / 2)

    asyncio.run(leave())
    assert len(decoder.bodies) == step
