"""An OpenAI-compatible server on loopback. A request's key names the episode whose policy answers it."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
import socket
from typing import TYPE_CHECKING

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardwise.base import threads
from shardwise.errors import InputError, LimitError, ShardwiseError
from shardwise.rl.agents import gateway_forms as forms

if TYPE_CHECKING:
    from shardwise.rl.agents.policy import Policy, Reply

MAX_BODY_BYTES = 32 * 2**20  # room for a conversation with images
_BACKLOG = 4096  # every episode of a step may connect at once
_KEEP_ALIVE_SECONDS = 30  # longer than clients keep a connection, so that none is closed as it is used again
_CLOSING_SECONDS = 5

_log = logging.getLogger(__name__)


class Gateway:
    """Serves the episodes of one event loop, on that loop. It may be made on any thread, and listens at once.

    Args:
        failures: gets the error, if the server itself fails.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, failures: threads.Failures) -> None:
        self._policies: dict[str, Policy] = {}
        self._warnings: set[str] = set()

        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._list_models),
        ]
        handlers = dict.fromkeys((HTTPException, ClientDisconnect, ShardwiseError, Exception), _answer_error)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            lifespan="off",
            ws="none",
            log_config=None,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = _ServerWithoutSignals(config)

        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # else a body waits 40 ms behind its headers
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

        self._serving: asyncio.Future[asyncio.Task[None]] = loop.create_future()
        # In an empty context: the server outlives the episode that first asks for it.
        loop.call_soon_threadsafe(self._start, listener, failures, context=contextvars.Context())

    def admit(self, policy: "Policy") -> str:
        """A new secret key, whose requests go to `policy`."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._policies[key] = policy
        return key

    def dismiss(self, key: str) -> None:
        """Refuse the key from now on."""
        self._policies.pop(key, None)

    async def close(self) -> None:
        """Stop listening, and drop every connection and the reply that it waits for."""
        self._policies.clear()
        self._server.should_exit = True
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([await self._serving])

    def _start(self, listener: socket.socket, failures: threads.Failures) -> None:
        self._serving.set_result(threads.start_task("gateway", self._server.serve([listener]), errors_to=failures))

    async def _list_models(self, request: Request) -> Response:
        return JSONResponse(forms.model_list(self._policy_of(request).model))

    async def _complete(self, request: Request) -> Response:
        self._policy_of(request)  # before anything is read
        asked = forms.read_request(await _read_body(request))
        policy = self._policy_of(request)
        self._warn_of_overrides(asked, policy)
        try:
            reply = await _reply_while_connected(request, policy, asked)
        except ShardwiseError:
            self._policy_of(request)  # 401, if the episode's end was the cause
            raise
        if asked.stream:
            events = forms.event_stream(reply, policy.model, asked.stream_options)
            return Response(events, media_type="text/event-stream")
        return JSONResponse(forms.completion(reply, policy.model))

    def _policy_of(self, request: Request) -> "Policy":
        """The policy that the request's key names. Any other key is answered with 401."""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._policies:
            raise HTTPException(401, "the key is unknown, or its episode has ended; each episode has a policy.api_key")
        return self._policies[key]

    def _warn_of_overrides(self, asked: forms.ChatRequest, policy: "Policy") -> None:
        """The texts do not depend on the request's values, so that a run with many workers says each once."""
        texts = [f"the gateway ignores {name}, which an agent's request has set" for name in asked.unsupported_fields]
        if asked.samples_otherwise(policy.sampling):
            texts.append("the run's sampling settings override those in an agent's request, such as its temperature")
        for text in texts:
            if text not in self._warnings:
                self._warnings.add(text)
                _log.warning(text)


class _ServerWithoutSignals(uvicorn.Server):
    """On the main thread, uvicorn would take SIGINT and SIGTERM from the process that it serves in."""

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        return contextlib.nullcontext()


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    return body


async def _reply_while_connected(request: Request, policy: "Policy", asked: forms.ChatRequest) -> "Reply":
    """Sample the reply, but abort it if the client leaves: a reply that no agent saw must not be trained on."""
    chat = policy.chat(asked.messages, tools=asked.tools or [], max_tokens=asked.token_limit, stop=asked.stop)
    replying = threads.start_task("gateway-reply", chat, errors_to=threads.RESULT)
    # After the body, all that a request can receive is the end of its connection.
    leaving = threads.start_task("gateway-client", request.receive(), errors_to=threads.RESULT)
    try:
        await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
        if replying.done():
            return replying.result()
        leaving.result()
        raise ClientDisconnect
    finally:
        replying.cancel()
        leaving.cancel()


async def _answer_error(request: Request, error: Exception) -> Response:
    """Any error, in OpenAI's form."""
    status, message, code = 500, f"{type(error).__name__}: {error}", None
    headers = {"x-should-retry": "false"}  # OpenAI's clients obey it; a failed episode is tried again as a whole
    match error:
        case HTTPException(status_code=401):
            status, message, code = 401, error.detail, "invalid_api_key"
        case HTTPException(status_code=404):
            status, message = 404, f"{request.url.path} is not served; use /v1/chat/completions or /v1/models"
        case HTTPException():
            status, message = error.status_code, error.detail
            headers.update(error.headers or {})
        case LimitError():
            status, message, code = 400, str(error), "episode_limit_reached"
        case InputError():
            status, message = 400, str(error)
    return JSONResponse(forms.error_body(status, message, code), status, headers)
