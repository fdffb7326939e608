"""The plug-in that makes `vllm serve` follow a publisher."""

from typing import Any

import vllm
from vllm.logger import init_logger

from shardwise.errors import InputError
from shardwise.serving import NAME
from shardwise.serving.checks import check_version
from shardwise.serving.follower import Follower
from shardwise.serving.gate import ROUTE, Gate
from shardwise.serving.settings import read_following

log = init_logger("vllm.shardwise")


class Plugin:
    name, required_tasks = NAME, ("generate",)

    def __init__(self) -> None:
        self._gate = Gate()
        self._follower: Follower | None = None

    def attach_router(self, app: Any) -> None:
        app.add_api_route(ROUTE, self._report, methods=["GET"])
        app.add_middleware(self._gate.around)

    async def init_state(self, engine: Any, state: Any, arguments: Any) -> None:
        config = engine.vllm_config
        if config.load_config.load_format != NAME:
            return
        following = read_following(config.load_config.model_loader_extra_config)
        if following is None or config.parallel_config.data_parallel_size > 1 or (arguments.api_server_count or 1) > 1:
            raise InputError("a server that follows a publisher has one API process and no data parallelism")
        for notice in check_version(vllm.__version__):
            log.warning("%s", notice)
        self._gate.guarding = True
        self._follower = Follower(engine, following, self._gate)
        await self._follower.start(f"vLLM on port {arguments.port}")

    async def _report(self) -> dict[str, Any]:
        """A publisher's `wait` ends a moment before the update does, so this waits for a pull under way."""
        await self._gate.settled.wait()
        return {"version": self._gate.version, "error": self._follower.error if self._follower else None}
