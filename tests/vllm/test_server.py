"""A stock `vllm serve` follows a publisher."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from shardwise import Publisher
from tests.support import models
from tests.support.processes import Process, free_address, free_port
from tests.sync.support import until

PROMPT = [4 + at * 7 % 41 for at in range(300)]
MANY = 1500


def request(port, route, body=None):
    data, direct = body and json.dumps(body).encode(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    call = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"})
    try:
        with direct.open(call, timeout=120) as response:
            text = response.read().decode()
            return response.status, json.loads(text) if text.startswith("{") else text
    except urllib.error.URLError as error:
        return getattr(error, "code", None), None


def complete(port, tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return request(port, "/v1/completions", {**body, "seed": 1})[1]["choices"][0]


def agreement(model, choice):
    """For each token, whether it came from these weights."""
    logits = model(torch.tensor([PROMPT + choice["token_ids"]])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    expected = logits[range(len(logits)), choice["token_ids"]]
    return torch.isclose(expected, torch.tensor(choice["logprobs"]["token_logprobs"]), atol=1e-3).tolist()


def exercise(port, address, in_flight):
    def version():
        return (request(port, "/shardwise/version")[1] or {}).get("version", "not started")

    until(lambda: version() is None, 200)
    assert (request(port, "/health")[0], request(port, "/v1/completions", {"prompt": "a"})[0]) == (503, 503)
    old, new, published = models.build(seed=1), models.build(seed=2), models.build(seed=1)
    with Publisher(published, address) as publisher, ThreadPoolExecutor() as pool:
        publisher.push(5)
        until(lambda: version() == 5)
        assert request(port, "/health")[0] == 200
        assert all(agreement(old, complete(port, 4)))

        under_way = pool.submit(complete, port, MANY)
        until(
            lambda: "} 1.0" in request(port, "/metrics")[1].partition("\nvllm:num_requests_running")[2].split("\n")[0]
        )
        published.load_state_dict(new.state_dict())
        publisher.push(6)
        choice = under_way.result()
        until(lambda: version() == 6)
        assert all(agreement(new, complete(port, 4)))
        if in_flight == "continue":
            before, after = agreement(old, choice), agreement(new, choice)
            assert all(before[: before.index(False)]) and before[0] and all(after[before.index(False) :])
        else:
            assert all(agreement(old, choice))
        assert (choice["finish_reason"], len(choice["token_ids"]) < MANY) == (
            ("abort", True) if in_flight == "abort" else ("length", False)
        )
    with Publisher(old, address) as restarted:
        restarted.push(1)
        until(lambda: version() == 1)
        assert all(agreement(old, complete(port, 4)))


@pytest.mark.parametrize(
    "in_flight", ["continue", *(pytest.param(each, marks=pytest.mark.all_pairs) for each in ("finish", "abort"))]
)
def test_no_request_sees_a_mixture(tiny, tmp_path, host, in_flight):
    port, address = free_port(), free_address()
    command = [Path(sys.executable).with_name("vllm"), "serve", tiny(), "--host=127.0.0.1", f"--port={port}"]
    command += ["--enforce-eager", "--dtype=float32", "--max-model-len=2000", f"--kv-cache-memory-bytes={1 << 27}"]
    following = json.dumps({"address": address, "in_flight": in_flight})
    command += ["--load-format=shardwise", f"--model-loader-extra-config={following}"]
    (tmp_path / "vllm-0.32.0.dist-info").mkdir()  # the command asks for its version, and the CPU build has another name
    (tmp_path / "vllm-0.32.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    environment = ["VLLM_PLUGINS=shardwise", "OMP_NUM_THREADS=1", f"PYTHONPATH={tmp_path}"]
    with subprocess.Popen(host.command(*environment, *command), start_new_session=True) as server:
        try:
            with Process(host) as client:
                client.start(exercise, port, address, in_flight)
                until(lambda: client.finished() or server.poll() is not None, 280)
                assert server.poll() is None
                client.result()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
