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
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwise import Publisher
from shardwise.errors import DeadlineError
from tests.support import models
from tests.support.processes import Process, free_address, free_port
from tests.sync.support import until

PROMPT = [4 + at * 7 % 41 for at in range(300)]
MANY = 60 if os.environ.get("TRITON_INTERPRET") else 1500  # enough to last until the next version


def request(port, route, body=None):
    """The status, and the answer with the version that its header names."""
    data = None if body is None else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    call = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"})
    try:
        with direct.open(call, timeout=120) as response:
            text = response.read().decode()
            if not text.startswith("{"):
                return response.status, text
            return response.status, {**json.loads(text), "header": response.headers["Shardwise-Version"]}
    except urllib.error.URLError as error:
        return getattr(error, "code", None), None


def complete(port, tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    status, answer = request(port, "/v1/completions", {**body, "seed": 1})
    assert status == 200
    return {**answer["choices"][0], "version": int(answer["header"])}


def agreement(model, choice):
    """For each token, whether it came from these weights."""
    logits = model(torch.tensor([PROMPT + choice["token_ids"]])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    expected = logits[range(len(logits)), choice["token_ids"]]
    return torch.isclose(expected, torch.tensor(choice["logprobs"]["token_logprobs"]), atol=1e-3).tolist()


def assert_answers_by(port, model, version):
    choice = complete(port, 4)
    assert (choice["version"], all(agreement(model, choice))) == (version, True)


def complete_until(port, version):
    """One request after another, right through an update. None may be refused."""
    choices = [complete(port, 2)]
    while choices[-1]["version"] != version:
        choices.append(complete(port, 2))
    return choices


def exercise_sleep(port, publisher, published, model):
    """On a CPU a sleep frees nothing, but vLLM goes through all of its steps."""
    assert request(port, "/sleep?level=1", {})[0] == 200
    published.load_state_dict(model.state_dict())
    publisher.push(20)
    with pytest.raises(DeadlineError):
        publisher.wait(20, timeout=1.5)
    assert request(port, "/is_sleeping")[1]["is_sleeping"]
    request(port, "/wake_up", {})
    publisher.wait(20)
    assert_answers_by(port, model, 20)

    request(port, "/sleep?level=2", {})
    request(port, "/wake_up?tags=weights", {})
    assert (request(port, "/health")[0], request(port, "/shardwise/version")[1]["version"]) == (503, None)
    request(port, "/wake_up?tags=kv_cache", {})
    until(lambda: request(port, "/health")[0] == 200)
    assert_answers_by(port, model, 20)


def exercise(port, address, in_flight):
    def version():
        return (request(port, "/shardwise/version")[1] or {}).get("version", "not started")

    until(lambda: version() is None, 200)
    assert (request(port, "/health")[0], request(port, "/v1/completions", {"prompt": "a"})[0]) == (503, 503)
    old, new, published = models.build(seed=1), models.build(seed=2), models.build(seed=1)
    with Publisher(published, address) as publisher, ThreadPoolExecutor() as pool:
        publisher.push(5)
        publisher.wait(5)
        assert_answers_by(port, old, 5)
        assert request(port, "/health")[0] == 200

        under_way = pool.submit(complete, port, MANY)
        until(
            lambda: "} 1.0" in request(port, "/metrics")[1].partition("\nvllm:num_requests_running")[2].split("\n")[0]
        )
        published.load_state_dict(new.state_dict())
        publisher.push(6)
        meanwhile = pool.submit(complete_until, port, 6)
        choice = under_way.result()
        assert choice["version"] == 5
        for each in meanwhile.result() if in_flight == "finish" else meanwhile.result()[-1:]:
            assert all(agreement({5: old, 6: new}[each["version"]], each))
        if in_flight == "continue":
            before, after = agreement(old, choice), agreement(new, choice)
            assert all(before[: before.index(False)]) and before[0] and all(after[before.index(False) :])
        else:
            assert all(agreement(old, choice))
        assert (choice["finish_reason"], len(choice["token_ids"]) < MANY) == (
            ("abort", True) if in_flight == "abort" else ("length", False)
        )

        for number, model in enumerate((old, new, old, new), 7):
            published.load_state_dict(model.state_dict())
            publisher.push(number)
            publisher.wait(number)
            if model is old:
                assert version() == number
            assert_answers_by(port, model, number)
        if in_flight == "finish":
            exercise_sleep(port, publisher, published, old)
    with Publisher(old, address) as restarted:
        restarted.push(1)
        until(lambda: version() == 1)
        assert_answers_by(port, old, 1)


def exercise_a_store(port, url):
    """The first version's publisher has gone before the server has started."""

    def serves(version):
        return (request(port, "/shardwise/version")[1] or {}).get("version") == version

    with Publisher(model := models.build(seed=1), url, delta=True) as publisher:
        publisher.push(1)
    until(lambda: serves(1), 200)
    assert_answers_by(port, model, 1)
    with Publisher(model, url, delta=True) as publisher:
        for version in (2, 3):
            model.model.layers[0].mlp.up_proj.weight.data[version] += 1
            model.model.norm.weight.data[version] += 1
            publisher.push(version)
            until(partial(serves, version))
            assert_answers_by(port, model, version)


@pytest.mark.parametrize("in_flight", ["continue", "finish", pytest.param("abort", marks=pytest.mark.all_pairs)])
def test_no_request_sees_a_mixture(tiny, tmp_path, host, in_flight):
    following = {"address": free_address(), "in_flight": in_flight, "delta": in_flight == "continue"}
    beside_a_server(tiny(), tmp_path, host, following, exercise, following["address"], in_flight)


@pytest.mark.all_pairs
def test_a_server_follows_object_storage(tiny, tmp_path, host):
    url = (tmp_path / "bucket").as_uri()
    beside_a_server(tiny(), tmp_path, host, {"address": url}, exercise_a_store, url)


def beside_a_server(folder, tmp_path, host, following, work, *arguments):
    """Call `work` with the port of a server that follows as told."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    command += ["--enforce-eager", "--dtype=float32", "--max-model-len=2000", f"--kv-cache-memory-bytes={1 << 27}"]
    command += ["--load-format=shardwise", f"--model-loader-extra-config={json.dumps(following)}"]
    (tmp_path / "vllm-0.32.0.dist-info").mkdir()  # the command asks for its version, and the CPU build has another name
    (tmp_path / "vllm-0.32.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)])
    environment = ["VLLM_PLUGINS=shardwise", "VLLM_SERVER_DEV_MODE=1", "OMP_NUM_THREADS=1"]
    environment.append(f"PYTHONPATH={os.pathsep.join(paths)}")
    with subprocess.Popen(host.command(*environment, *command), start_new_session=True) as server:
        try:
            with Process(host) as client:
                client.start(work, port, *arguments)
                until(lambda: client.finished() or server.poll() is not None, 280)
                assert server.poll() is None
                client.result()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
