"""examples/vllm_router.py, in front of servers that only note what they are asked."""

import argparse
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient

from support import PATIENCE
from vllm_router import Router

PARAMS = {"do_remote_prefill": True, "manyworld_key": "key"}
PATH = "/v1/completions"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.do_GET()
        self.wfile.write(json.dumps({"kv_transfer_params": PARAMS}).encode())


@pytest.fixture
def serve(stack):
    def start():
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return server

    return start


def route(prefillers, decoders, timeout=PATIENCE):
    prefill, decode = (
        [f"http://127.0.0.1:{getattr(each, 'socket', each).getsockname()[1]}" for each in servers]
        for servers in (prefillers, decoders)
    )
    options = {"timeout": timeout, "prefill_timeout": 10 * PATIENCE}
    router = Router(argparse.Namespace(prefill=prefill, decode=decode, **options))
    router.client.timeout = PATIENCE  # So that only `/health` is impatient.
    return TestClient(Starlette(routes=[Route(PATH, router.complete, methods=["POST"])]))


def test_a_prompt_is_prefilled_and_then_decoded(serve):
    prefiller, decoder = serve(), serve()
    body = {"prompt": "a", "max_tokens": 9, "stream": True, "kv_transfer_params": {"own": 1}}
    with route([prefiller], [decoder]) as client:
        assert client.post(PATH, json=body).status_code == 200
        assert client.post(PATH, json=body | {"prompt": ["a", "b"]}).status_code == 200
        assert client.post(PATH, content="[").status_code == 400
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
