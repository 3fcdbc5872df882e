"""Runs `vllm serve` and the router for the tests. As a program, it downloads the models."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Its heads can be split in two, unlike the other's.
EVEN_MODEL = "distilbert/distilgpt2"
BLOCK_TOKENS = 32
PATIENCE = 600
WATCHDOG = float(os.environ.get("MANYWORLD_TIMEOUT", "2"))

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or every start compiles vLLM's sources again.
}
FLAGS = [
    *("--host=127.0.0.1", "--dtype=float32", "--enforce-eager", "--enable-prefix-caching"),
    *("--max-model-len=256", "--max-num-seqs=8", f"--block-size={BLOCK_TOKENS}"),
    *("--kv-cache-memory-bytes=134217728", '--kernel-config={"enable_jit_warmup": false}'),
]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def write_plugin(folder):
    """With `folder` on the path, vLLM finds torch_cpu_platform.py."""
    (folder / "find_platform.py").write_text(
        'def find(): return "torch_cpu_platform.TorchCpuPlatform"\n'
    )
    info = folder / "find_platform-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: find_platform\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ncpu_test = find_platform:find\n"
    )


class Program:
    """An HTTP server in a process group of its own, which gets every signal."""

    def __init__(self, folder, port, *command):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.folder, self.command = folder, [*command, f"--port={port}"]
        self.start()

    def start(self, *flags):
        path = os.pathsep.join([str(self.folder), str(HERE), os.environ["PYTHONPATH"]])
        self.log_file = self.folder / f"{self.port}-{time.time_ns()}.log"
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*self.command, *flags],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self.log_file.read_text()

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        self.process.wait()

    def wait_ready(self):
        def answers():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(OSError):
                return self.fetch("/health")

        eventually(answers)
        return self

    def send(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return contextlib.closing(connection)

    def fetch(self, path, body=None):
        with self.send(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def complete(self, **body):
        status, text = self.fetch("/v1/completions", {"temperature": 0, **body})
        assert status == 200, text
        return json.loads(text)

    def metric(self, name, label=""):
        lines = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", self.fetch("/metrics")[1], re.MULTILINE)
        values = [float(value) for labels, value in lines if label in labels]
        assert values, f"there is no {name} with {label!r}"
        return sum(values)

    def computed_tokens(self):
        return self.metric("prompt_tokens_by_source_total", 'source="local_compute"')

    def pinned(self):
        return self.metric("kv_cache_usage_perc") > 0


def serve(folder, port, *flags, model=MODEL, role=None, **settings):
    if role:
        transfer = {
            "kv_connector": "ManyworldConnector",
            "kv_connector_module_path": "manyworld.vllm",
            "kv_role": role,
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": settings,
        }
        flags = (*flags, f"--kv-transfer-config={json.dumps(transfer)}")
    return Program(
        folder, port, Path(sys.executable).parent / "vllm", "serve", model, *FLAGS, *flags
    )


def route(folder, port, prefiller, decoder):
    return Program(
        *(folder, port, sys.executable, HERE.parents[1] / "examples/vllm_router.py"),
        *("--prefill", prefiller.url, "--decode", decoder.url, f"--timeout={WATCHDOG}"),
    )


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import snapshot_download

    for name in (MODEL, EVEN_MODEL):
        files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
        snapshot_download(name, allow_patterns=[*files, "vocab.json", "merges.txt"])
