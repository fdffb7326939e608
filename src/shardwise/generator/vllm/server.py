"""The plug-in that makes `vllm serve` follow a publisher."""

import asyncio
import contextlib
from typing import Any

from starlette.responses import JSONResponse
from vllm.logger import init_logger

from shardwise.errors import InputError, ShardwiseError
from shardwise.generator.vllm import NAME
from shardwise.generator.vllm.settings import Following, read_following, results_of
from shardwise.sync.messages import Stamp
from shardwise.sync.watcher import Watcher

ROUTE = "/shardwise/version"
_ALWAYS_OPEN = (ROUTE, "/metrics", "/version")
_PAUSE_MODES = {"finish": "wait", "abort": "abort", "continue": "keep"}
_POLL_SECONDS = 1.0

log = init_logger("vllm.shardwise")


class Plugin:
    name, required_tasks = NAME, ("generate",)

    def __init__(self) -> None:
        self._holds: Stamp | None = None  # None unless every rank has all of one version
        self._error: str | None = None
        self._following = False

    def attach_router(self, app: Any) -> None:
        app.add_api_route(ROUTE, self._report, methods=["GET"])
        app.add_middleware(self._gate)

    async def init_state(self, engine: Any, state: Any, arguments: Any) -> None:
        config = engine.vllm_config
        if config.load_config.load_format != NAME:
            return
        following = read_following(config.load_config.model_loader_extra_config)
        if following is None or config.parallel_config.data_parallel_size > 1 or (arguments.api_server_count or 1) > 1:
            raise InputError("a server that follows a publisher has one API process and no data parallelism")
        self._engine, self._following = engine, True
        await engine.pause_generation(mode="keep")
        for notice in (
            await self._on_ranks("prepare", f"vLLM on port {arguments.port}", following.budget, following.transport)
        )[0]:
            log.warning("%s", notice)
        self._task = asyncio.create_task(self._follow(following, Watcher(following.address, "vLLM's watcher")))

    async def _follow(self, following: Following, watcher: Watcher) -> None:
        with contextlib.closing(watcher):
            while not self._engine.errored:
                try:
                    if stamp := await asyncio.to_thread(watcher.newest, _POLL_SECONDS, self._holds):
                        await self._update(following, watcher, stamp)
                except ShardwiseError as error:
                    if self._error != str(error):
                        log.error("cannot follow %s, and will try again: %s", following.address, error)
                    self._error = str(error)
                    await asyncio.sleep(_POLL_SECONDS)

    async def _update(self, following: Following, watcher: Watcher, stamp: Stamp) -> None:
        """The engine goes on only with whole weights: the new ones, or the old if no rank was touched."""
        mode = _PAUSE_MODES[following.in_flight] if self._holds else "keep"
        await self._engine.pause_generation(mode=mode, clear_cache=True)
        before = self._holds
        try:
            newest = await asyncio.to_thread(watcher.newest, 0.0)  # waiting for requests can take long
            stamp = newest or stamp
            await self._on_ranks("pull", following.address, stamp.version, following.timeout)
        except ShardwiseError:
            held = await self._on_ranks("holds")
            self._holds = before if before and set(held) == {str(before)} else None
            raise
        else:
            held = await self._on_ranks("holds")  # the publisher may have been restarted meanwhile
            self._holds, self._error = stamp if set(held) == {str(stamp)} else None, None
            await self._engine.update_weight_version(str(stamp.version))
            log.info("serving version %d", stamp.version)
        finally:
            if self._holds:
                await self._engine.resume_generation()

    async def _on_ranks(self, method: str, *arguments: object) -> list[Any]:
        return results_of(await self._engine.collective_rpc(NAME, args=(method, list(arguments))))

    async def _report(self) -> dict[str, Any]:
        return {"version": self._holds.version if self._holds else None, "error": self._error}

    def _gate(self, app: Any) -> Any:
        async def gated(scope: Any, receive: Any, send: Any) -> None:
            shut = self._following and not self._holds and scope["type"] == "http" and scope["path"] not in _ALWAYS_OPEN
            refusal = JSONResponse({"error": {"message": "no whole version of the weights yet", "code": 503}}, 503)
            await (refusal if shut else app)(scope, receive, send)

        return gated
