"""The middleware of a following server, which holds requests while the weights change."""

import asyncio
from functools import partial
from typing import Any

import msgspec

ROUTE = "/shardwise/version"
HEADER = b"shardwise-version"
_ALWAYS_OPEN = (ROUTE, "/metrics", "/version", "/sleep", "/wake_up", "/is_sleeping", "/release_kv_cache_memory")


class Gate:
    """vLLM itself refuses new requests during most pauses, so they wait here."""

    def __init__(self) -> None:
        self.guarding = False  # a server with another load format is left alone
        self.version: int | None = None  # None unless every rank has all of one version
        self.failure: str | None = None  # once set, all requests are refused with it
        self.under_way = 0  # requests that may be generating
        self.admitting = asyncio.Event()  # clear for the whole of an update
        self.settled = asyncio.Event()  # clear from the start of its pull, while `version` may be out of date
        self.open()

    def open(self) -> None:
        self.admitting.set()
        self.settled.set()

    def around(self, app: Any) -> Any:
        return partial(self._handle, app)

    async def _handle(self, app: Any, scope: Any, receive: Any, send: Any) -> None:
        if not self.guarding or scope["type"] != "http" or _route_of(scope) in _ALWAYS_OPEN:
            await app(scope, receive, send)
            return
        may_generate = scope["method"] == "POST"
        # The next update may have begun by the time that a waiting request runs again.
        while not self.admitting.is_set() and (may_generate or self.version is None):
            await self.admitting.wait()
        if self.failure or self.version is None:
            await _refuse(send, self.failure or "no whole version of the weights yet")
            return
        self.under_way += may_generate
        try:
            await app(scope, receive, partial(_send_with_version, send, self.version) if may_generate else send)
        finally:
            self.under_way -= may_generate


def _route_of(scope: Any) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


async def _send_with_version(send: Any, version: int, message: dict[str, Any]) -> None:
    if message["type"] == "http.response.start":
        message = {**message, "headers": [*message.get("headers", ()), (HEADER, str(version).encode())]}
    await send(message)


async def _refuse(send: Any, reason: str) -> None:
    await send({"type": "http.response.start", "status": 503, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": msgspec.json.encode({"error": {"message": reason, "code": 503}})})
