"""The moments of an update that a real server cannot be stopped in. `tests/vllm/test_server.py` runs the real one."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch

from shardwise import Publisher
from shardwise.serving.follower import Follower
from shardwise.serving.gate import HEADER, Gate
from shardwise.serving.settings import Following
from tests.support.processes import free_address


async def answer(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})


async def request(gate, method="POST", path="/v1/completions"):
    """Its status, headers and body."""
    send = AsyncMock()
    await gate.around(answer)({"type": "http", "method": method, "path": path}, None, send)
    start, body = (call.args[0] for call in send.call_args_list)
    return start["status"], dict(start.get("headers", ())), body["body"].decode()


def guarding(version):
    gate = Gate()
    gate.guarding, gate.version = True, version
    return gate


@pytest.mark.parametrize("before", [None, 1])
def test_a_request_waits_out_an_update_and_names_the_new_version(before):
    async def scenario():
        gate = guarding(before)
        gate.admitting.clear()
        waiting = asyncio.create_task(request(gate))
        assert (await request(gate, "GET", "/metrics"))[0] == 200
        await asyncio.sleep(0.01)
        assert not waiting.done()
        gate.version = 2
        gate.open()
        status, headers, _ = await waiting
        assert (status, headers[HEADER], gate.under_way) == (200, b"2", 0)

    asyncio.run(scenario())


def test_a_healthy_server_stays_so_during_an_update():
    gate = guarding(1)
    gate.admitting.clear()
    assert asyncio.run(asyncio.wait_for(request(gate, "GET", "/health"), 5))[0] == 200


def test_an_error_of_the_follower_reaches_the_requests_that_wait():
    async def scenario(address):
        gate, paused, may_fail = guarding(1), asyncio.Event(), asyncio.Event()

        async def pause(mode, clear_cache=False):
            if clear_cache:
                paused.set()
                await may_fail.wait()
                raise KeyError("surprise")

        engine = AsyncMock(errored=False, pause_generation=pause)
        engine.output_processor = SimpleNamespace(request_states={"under way": None})
        engine.collective_rpc.return_value = [{"result": []}]
        follower = Follower(engine, Following(address), gate)
        await follower.start("server")
        await paused.wait()
        waiting = asyncio.create_task(request(gate))
        await asyncio.sleep(0)
        may_fail.set()
        status, _, body = await waiting
        assert (status, "KeyError: 'surprise'" in body, "surprise" in follower.error) == (503, True, True)
        assert (await request(gate, "GET", "/health"))[0] == 503
        engine.abort.assert_awaited_once_with(["under way"], internal=True)

    with Publisher({"weight": torch.ones(2)}, address := free_address()) as publisher:
        publisher.push(2)
        asyncio.run(asyncio.wait_for(scenario(address), 20))
