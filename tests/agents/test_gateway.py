"""The gateway, through OpenAI's own client and openai-agents."""

import asyncio
import json
import re
import signal
from concurrent.futures import Future
from pathlib import Path

import agents
import httpx
import openai
import pytest
import starlette.requests
import uvicorn

from shardwise.base import threads
from shardwise.errors import RunError
from shardwise.rl.agents import gateway
from shardwise.rl.agents.policy import Policy
from tests.support import episodes
from tests.support.episodes import call

MANUAL = Path(__file__).parents[2] / "docs" / "gateway.md"
QUESTION = [{"role": "user", "content": "what is 2+3?"}]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]
# Not spaced as the template writes a call, so that tokenising it again would give other ids.
TERSE_CALL = '<tool_call>{"name":"add","arguments":{"a":2,"b":3}}</tool_call>'


@pytest.fixture(scope="module")
def shared(chat_model):
    with episodes.stage(chat_model, max_turns=3, room=600) as made:
        yield made


def client_of(policy, kind=openai.AsyncOpenAI, **options):
    return kind(**{"base_url": policy.base_url, "api_key": policy.api_key, **options})


def create(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def with_client(function):
    """A rollout function that hands `function` an open client."""

    async def rollout(policy, row):
        async with client_of(policy) as client:
            await function(client)
        return 1.0

    return rollout


async def whole(client, messages):
    return await create(client, messages, tools=TOOLS)


async def streamed(client, messages):
    usage = {"include_usage": True}
    async with client.chat.completions.stream(
        model="any", messages=messages, tools=TOOLS, stream_options=usage
    ) as each:
        return await each.get_final_completion()


async def blocking(client, messages):
    with client_of(client, openai.OpenAI) as plain:
        return await asyncio.to_thread(create, plain, messages, tools=TOOLS)


def as_it_is(message):
    return message


def dumped(message):
    return message.model_dump()


def rewritten(message):
    """As a framework that keeps calls in a form of its own would send it back."""
    calls = [
        {"id": f"own-{at}", "type": "function", "function": {"arguments": "", "name": each.function.name}}
        for at, each in enumerate(message.tool_calls)
    ]
    for ours, theirs in zip(message.tool_calls, calls, strict=True):
        theirs["function"]["arguments"] = json.dumps(json.loads(ours.function.arguments), indent=1)
    return {"role": "assistant", "content": None, "tool_calls": calls, "refusal": None, "agent": "adder"}


@pytest.mark.parametrize("ask", [whole, streamed, blocking])
@pytest.mark.parametrize("resend", [as_it_is, dumped, rewritten])
def test_a_reply_that_is_sent_back_extends_its_branch(shared, ask, resend):
    answers, calls = [], TERSE_CALL + call("add", a=1, b="é")

    async def agent(client):
        answers.append(await ask(client, QUESTION))
        message = answers[0].choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": "5"} for each in message.tool_calls]
        answers.append(await ask(client, [*QUESTION, resend(message), *results]))

    trajectory = shared.play(with_client(agent), calls, "it is 5")
    first, last = (answer.choices[0] for answer in answers)
    assert [json.loads(each.function.arguments) for each in first.message.tool_calls] == [
        {"a": 2, "b": 3},
        {"a": 1, "b": "é"},
    ]
    assert (first.finish_reason, last.finish_reason, last.message.content) == ("tool_calls", "stop", "it is 5")
    assert len(trajectory.leaves) == 1
    assert shared.read() == (
        "<bos><tool>add</tool>user: what is 2+3?<end>\n"
        f"assistant: {calls}<end>\ntool: 5<end>\ntool: 5<end>\nassistant: "
    )
    usage = answers[1].usage
    assert usage.prompt_tokens == len(shared.requests[-1].prompt)
    assert usage.total_tokens == sum(len(span.tokens) for span in trajectory.spans)


def test_the_manuals_agents_run(shared):
    plain, with_tools = {}, {}
    for code, names in zip(
        re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S), (plain, with_tools), strict=True
    ):
        exec(code, names)

    assert shared.play(plain["rollout"], "it is 5").reward == 1
    trajectory = shared.play(with_tools["rollout"], f"adding{TERSE_CALL}", "it is 5")
    assert (trajectory.reward, trajectory.turns, len(trajectory.leaves)) == (1, 2, 1)
    assert shared.read().endswith(f"{TERSE_CALL}<end>\ntool: 5<end>\nassistant: ")


def test_openai_agents_streams_on_one_branch(shared):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    async def agent(client):
        adder = agents.Agent("adder", "be brief", tools=[add], model=agents.OpenAIChatCompletionsModel("any", client))
        result = agents.Runner.run_streamed(adder, "what is 2+3?", run_config=agents.RunConfig(tracing_disabled=True))
        async for _ in result.stream_events():
            pass
        assert result.final_output == "it is 6"

    trajectory = shared.play(with_client(agent), f"adding{TERSE_CALL}", call("add", a=5, b=1), "it is 6")
    assert (trajectory.turns, len(trajectory.leaves)) == (3, 1)
    assert shared.read().endswith("tool: 6<end>\nassistant: ")


def test_a_blocking_agent_runs_in_a_worker(stage):
    def rollout(policy, row):
        with client_of(policy, openai.OpenAI) as client:
            first = create(client).choices[0].message
            return float(create(client, [*QUESTION, first, *QUESTION]).choices[0].message.content)

    trajectory = stage(rollout=rollout).play(None, "4", "5")
    assert (trajectory.reward, trajectory.turns, len(trajectory.leaves)) == (5, 2, 1)


def test_a_request_may_shorten_its_reply(shared):
    async def agent(client):
        for fields, expected in [
            ({"max_tokens": 3}, ("one", "length")),
            ({"max_completion_tokens": 2}, ("on", "length")),
            ({"stop": "two"}, ("one ", "stop")),
        ]:
            (choice,) = (await create(client, **fields)).choices
            assert (choice.message.content, choice.finish_reason) == expected

    assert shared.play(with_client(agent), "one two three").turns == 3


def test_the_runs_sampling_wins_with_one_warning(stage, caplog):
    async def agent(client):
        await create(client, temperature=1, top_p=1, tool_choice="auto", presence_penalty=0)
        assert caplog.messages == []
        await create(client, temperature=0, tool_choice="required")
        await create(client, top_p=0.5, tool_choice="required")

    own = stage()
    own.play(with_client(agent), "5")
    assert [request.sampling for request in own.requests] == [own.sampling] * 3
    assert [("tool_choice" in text, "override" in text) for text in caplog.messages] == [(True, False), (False, True)]


def test_each_key_names_its_own_episode_until_that_ends(shared):
    keys, all_began = [], asyncio.Barrier(6)

    async def agent(client):
        keys.append(client.api_key)
        await all_began.wait()
        await create(client, [{"role": "user", "content": client.api_key}])

    ask = shared.scripted("ok")
    under_way = [shared.submit(ask, with_client(agent)) for _ in range(all_began.parties)]
    assert sorted(each.result(60).messages[0]["content"] for each in under_way) == sorted(set(keys))

    async def late(client):
        assert [model.id async for model in client.models.list()] == ["the model"]
        for key in (keys[0], "sk-unknown"):
            other = client.with_options(api_key=key)
            for request in (create(other), other.models.list()):
                with pytest.raises(openai.AuthenticationError) as raised:
                    await request
                assert raised.value.code == "invalid_api_key"

    assert shared.play(with_client(late), "ok").turns == 0


@pytest.mark.parametrize(
    ("content", "cause", "stop_reason"), [("hi", "agent.max_turns", "turns"), ("x" * 600, "context", "length")]
)
def test_a_limit_gives_400_and_does_not_fail_the_episode(shared, content, cause, stop_reason):
    errors = []

    async def agent(client):
        await create(client)
        try:
            while True:
                await create(client, [{"role": "user", "content": content}], stream=True)
        except openai.BadRequestError as error:
            errors.append(error)
            raise

    trajectory = shared.play(with_client(agent), "ok")
    assert (trajectory.reward, trajectory.stop_reason) == (None, stop_reason)
    assert errors[0].code == "episode_limit_reached" and cause in errors[0].message


def body(**fields):
    return json.dumps({"messages": QUESTION, **fields}).encode()


def test_bad_requests_are_answered_in_openais_form(shared):
    async def in_chunks():
        for _ in range(gateway.MAX_BODY_BYTES // 2**20 + 1):
            yield bytes(2**20)

    bodies = [
        (body(n=2), 400, "n must be 1"),
        (body(functions=[{"name": "add"}]), 400, "as tools"),
        (body(max_tokens=0), 400, "max_tokens"),
        (body(stop=[""]), 400, "stop"),
        (body(messages=[]), 400, "messages"),
        (body(messages=[{"content": "no role"}]), 400, "role"),
        (body(tools=[{"type": "function"}]), 400, "chat template"),
        (b"{}", 400, "messages"),
        (b"{", 400, "not a request"),
        (b'{"messages": [{"role": "\xff"}]}', 400, "not a request"),
        (b'{"messages": [{"role": ' + b"[" * 100_000, 400, "not a request"),
        (bytes(gateway.MAX_BODY_BYTES + 1), 413, "limit"),
        (in_chunks(), 413, "limit"),
    ]
    cases = [("POST", "chat/completions", *each) for each in bodies]
    cases += [("POST", "responses", body(), 404, "use /v1/chat"), ("GET", "chat/completions", b"", 405, "Method")]

    async def rollout(policy, row):
        headers = {"authorization": f"Bearer {policy.api_key}"}
        async with httpx.AsyncClient(base_url=policy.base_url, headers=headers, trust_env=False) as client:
            for method, path, content, status, cause in cases:
                answer = await client.request(method, path, content=content)
                error = answer.json()["error"]
                assert (answer.status_code, error["type"]) == (status, "invalid_request_error"), error
                assert cause in error["message"] and set(error) == {"message", "type", "param", "code"}, error
            assert (await client.post("chat/completions", content=body())).status_code == 200

    assert shared.play(rollout, "ok").turns == 1


class Stalled:
    """An `ask` that never answers."""

    def __init__(self):
        self.asked, self.aborted = Future(), Future()

    def __call__(self, requests, home=None):
        reply = Future()
        reply.add_done_callback(self.aborted.set_result)
        self.asked.set_result(None)
        return [reply]


def test_a_client_that_leaves_aborts_its_reply(shared):
    ask = Stalled()

    async def agent(client):
        request = asyncio.create_task(create(client))
        await asyncio.wrap_future(ask.asked)
        request.cancel()
        assert (await asyncio.wait_for(asyncio.wrap_future(ask.aborted), 20)).cancelled()

    assert shared.submit(ask, with_client(agent)).result(60).turns == 0


def test_a_request_that_outlives_its_episode_gets_401(shared):
    ask = Stalled()
    with threads.Pool("client", 1, errors_to=threads.RESULT) as pool:
        requests = []

        def request(policy):
            with client_of(policy, openai.OpenAI, timeout=20) as client:
                create(client)

        async def rollout(policy, row):
            requests.append(pool.submit(request, policy))  # which also asks for the key on another thread
            await asyncio.wrap_future(ask.asked)

        shared.submit(ask, rollout).result(60)
        with pytest.raises(openai.AuthenticationError):
            requests[0].result(60)


@pytest.mark.parametrize(("owner", "name"), [(Policy, "chat"), (starlette.requests.Request, "receive")])
def test_a_failure_while_a_request_waits_gives_500(shared, monkeypatch, owner, name):
    failures = []

    async def fail(*_, **__):
        failures.append(name)
        raise KeyError("on purpose")

    async def agent(client):
        with pytest.raises(openai.InternalServerError, match="on purpose"):
            await create(client)

    monkeypatch.setattr(owner, name, fail)
    shared.submit(Stalled(), with_client(agent)).result(60)
    assert failures == [name]  # the client did not try again


def test_the_failure_of_the_server_is_recorded(monkeypatch):
    async def fail(_, sockets):
        sockets[0].close()
        raise KeyError("on purpose")

    async def serve():
        await gateway.Gateway(asyncio.get_running_loop(), failures).close()

    failures = threads.Failures()
    monkeypatch.setattr(uvicorn.Server, "serve", fail)
    asyncio.run(serve())
    with pytest.raises(RunError, match="on purpose"):
        failures.check()


def test_it_takes_no_signals_and_closes_under_a_waiting_request():
    async def serve():
        handler, failures = signal.getsignal(signal.SIGTERM), threads.Failures()
        server = gateway.Gateway(asyncio.get_running_loop(), failures)
        url = httpx.URL(server.base_url)
        assert url.host == "127.0.0.1"
        reader, writer = await asyncio.open_connection(url.host, url.port)
        headers = f"host: a\r\nauthorization: Bearer {server.admit(None)}\r\ncontent-length: 9\r\nexpect: 100-continue"
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert b"100 Continue" in await reader.readuntil(b"\r\n\r\n")
        assert signal.getsignal(signal.SIGTERM) == handler

        await server.close()
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(url.host, url.port)
        failures.check()

    asyncio.run(serve())
