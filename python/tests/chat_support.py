"""Runs examples/chat_server.py for the tests, and judges answers by transformers' unsplit model."""

import contextlib
import functools
import http.client
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import torch
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: A token may differ from the reference's only where their logits are this close.
TIE = 0.001
PATIENCE = 300


def user(text):
    return [{"role": "user", "content": text}]


def fetch(address, path, body=None):
    """The status and the body of a GET, or with `body` of a POST."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Program:
    """A leader or a replica, with all that it has printed."""

    def __init__(self, *arguments):
        command = [sys.executable, EXAMPLES / "chat_server.py", "--http=127.0.0.1:0", *arguments]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.log = ""
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log += line

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        print(self.log)

    def wait(self):
        self.process.wait(PATIENCE)
        self.reader.join()
        return self.process.returncode

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.reader.is_alive() and time.monotonic() < deadline, self.log
            time.sleep(0.02)
        return result

    def printed(self, pattern):
        return self.until(lambda: re.search(pattern, self.log))[1]

    @property
    def address(self):
        return self.printed(r"serving .* at http://(\S+)/v1")

    @property
    def pool_address(self):
        return self.printed(r"--join (\S+)")

    @functools.cached_property
    def client(self):
        """It never retries, which would hide a failure."""
        return openai.OpenAI(
            base_url=f"http://{self.address}/v1",
            api_key="unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def probe(self, path):
        return fetch(self.printed(r"metrics at http://(\S+)/metrics"), path)

    def metric(self, name):
        """The sum over its labels."""
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.probe("/metrics")[1], re.MULTILINE)
        assert values, name
        return sum(map(float, values))


class Reference:
    def __init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.model.requires_grad_(False)

    def prompt(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def generate(self, messages, limit):
        prompt = torch.tensor([self.prompt(messages)])
        mask = torch.ones_like(prompt)
        made = self.model.generate(
            prompt, attention_mask=mask, max_new_tokens=limit, do_sample=False
        )
        return made[0, prompt.shape[1] :].tolist()

    def logits(self, messages, tokens):
        """Those from which each of `tokens` was picked, in one pass."""
        ids = torch.tensor([self.prompt(messages) + tokens[:-1]])
        return self.model(ids, logits_to_keep=len(tokens)).logits[0]

    def check_greedy(self, messages, tokens, limit):
        """Each token is the best after those before it. Returns how many won only by a tie."""
        logits = self.logits(messages, tokens)
        behind = logits.max(1).values - logits[range(len(tokens)), tokens]
        assert behind.max() <= TIE, (self.text(tokens), behind)
        end = self.tokenizer.eos_token_id
        assert end not in tokens[:-1]
        assert len(tokens) == limit or (len(tokens) < limit and tokens[-1] == end)
        return int(behind.count_nonzero())
