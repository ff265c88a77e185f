"""Asks a server for greedy tokens, over its OpenAI interface."""

import contextlib
import json
import subprocess
import time
import urllib.error
import urllib.request
from typing import Any

_LENGTHS = (5, 17, 40, 300, 9, 3, 21, 33, 7, 64, 12, 26)
PROMPTS = [[3 + (7 * i + 31 * k) % 1000 for i in range(n)] for k, n in enumerate(_LENGTHS)]
LONG_PROMPT = [3 + (i * i + 5 * i) // 2 % 997 for i in range(3000)]
_GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}

Answer = dict[str, Any]  # a prompt, its tokens and their log-probabilities


class Client:
    def __init__(self, port: int, deadline: float) -> None:
        self._url, self._deadline = f"http://127.0.0.1:{port}", deadline
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def await_start(self, server: subprocess.Popen[bytes]) -> None:
        while server.poll() is None and self.seconds_left():
            with contextlib.suppress(OSError), self._opener.open(f"{self._url}/health", timeout=5):
                return
            time.sleep(0.3)
        raise OSError(f"the server has not started; its exit status is {server.poll()}")

    def metrics_of_ll_ep(self) -> list[str]:
        """Workers write them only now and then."""
        for _ in range(8):
            with self._opener.open(f"{self._url}/metrics", timeout=5) as reply:
                lines = reply.read().decode().splitlines()
            if own := [line for line in lines if line.startswith("ll_ep_")]:
                return own
            time.sleep(1)
        return []

    def post(self, path: str, **body: Any) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request, timeout=self.seconds_left() + 0.1) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{path} gave {error.code}: {error.read().decode()}") from error

    def ask(self, prompts: list[list[int]]) -> list[Answer]:
        reply = json.loads(self.post("/v1/completions", model="tiny", prompt=prompts, **_GREEDY))
        return [
            {
                "prompt": prompts[choice["index"]],
                # The tokenizer spells token 7 as "t7".
                "tokens": [int(word.strip()[1:]) for word in choice["logprobs"]["tokens"]],
                "logprobs": choice["logprobs"]["token_logprobs"],
            }
            for choice in reply["choices"]
        ]
