"""Brings each new version of a publisher into a served engine."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import Any

from shardwise.base import threads
from shardwise.errors import ShardwiseError
from shardwise.serving import NAME
from shardwise.serving.gate import Gate
from shardwise.serving.settings import Following, results_of
from shardwise.weights.sync.messages import Stamp
from shardwise.weights.sync.watcher import Watcher

_PAUSE_MODES = {"finish": "wait", "abort": "abort", "continue": "keep"}
_POLL_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.005
_FETCH_POLL_SECONDS = 0.02

log = logging.getLogger("vllm.shardwise")  # under vLLM's own, so that it is shown with the server's log


class Follower:
    """It also stands between the engine and those who put it to sleep, as a pull needs the weights' memory."""

    def __init__(self, engine: Any, following: Following, gate: Gate) -> None:
        self._engine, self._following, self._gate = engine, following, gate
        self._holds: Stamp | None = None
        self.error: str | None = None
        self._exclusive = asyncio.Lock()  # an update, a sleep or a waking
        self._asleep = False
        self._wakes_after_pull = False
        self._wake_engine = engine.wake_up
        engine.wake_up = self._wake_up
        engine.sleep = partial(self._sleep, engine.sleep)
        engine.release_kv_cache_memory = partial(self._release_cache, engine.release_kv_cache_memory)

    async def start(self, name: str) -> None:
        await self._engine.pause_generation(mode="keep")
        following = self._following
        options = following.budget, following.transport, following.delta, following.relay
        notices = await self._on_ranks("prepare", name, *options)
        for notice in notices[0]:
            log.warning("%s", notice)
        self._task = threads.start_task("follow", self._follow(), errors_to=threads.Failures(self._give_up))

    async def _follow(self) -> None:
        with contextlib.closing(Watcher(self._following.address, "vLLM's watcher")) as watcher:
            while not self._engine.errored:
                try:
                    stamp = await asyncio.to_thread(watcher.newest, _POLL_SECONDS, self._holds)
                    if stamp and not await self._update_if_awake(watcher, stamp):
                        await asyncio.sleep(_POLL_SECONDS)
                except ShardwiseError as error:
                    if self.error != str(error):
                        log.error("cannot follow %s, and will try again: %s", self._following.address, error)
                    self.error = str(error)
                    await asyncio.sleep(_POLL_SECONDS)
                except Exception:
                    await self._abort_requests()  # nobody would end the pause that holds them
                    raise

    def _give_up(self, error: ShardwiseError) -> None:
        """Serving on would mean old weights for ever."""
        self.error = self._gate.failure = f"this server no longer follows {self._following.address}: {error}"
        log.error("%s", self.error)
        self._gate.open()

    async def _update_if_awake(self, watcher: Watcher, stamp: Stamp) -> bool:
        """The engine goes on only with whole weights: the new ones, or the old if no rank was touched."""
        async with self._exclusive:
            if self._asleep and not self._wakes_after_pull:
                return False
            if self._holds:
                await self._fetch(stamp)
            self._gate.admitting.clear()
            try:
                await self._pause()
                try:
                    await self._pull(watcher, stamp)
                finally:
                    if self._holds:
                        await self._resume()
            except ShardwiseError:  # any other error keeps the gate shut until `_give_up` has told it why
                self._gate.open()
                raise
            self._gate.open()
            return True

    async def _fetch(self, stamp: Stamp) -> None:
        """As much of the pull as can be done while requests are still served."""
        await self._on_ranks("start_fetch", self._following.address, stamp.version, self._following.timeout)
        while not all(await self._on_ranks("has_fetched")):
            await asyncio.sleep(_FETCH_POLL_SECONDS)

    async def _pause(self) -> None:
        """First the requests that were let in must end: vLLM would refuse those that have not reached it yet."""
        in_flight = self._following.in_flight if self._holds else "continue"
        deadline = time.monotonic() + self._following.timeout  # for clients that stall; vLLM waits for the others
        while in_flight != "continue" and self._gate.under_way and time.monotonic() < deadline:
            if in_flight == "abort":
                await self._abort_requests()
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await self._engine.pause_generation(mode=_PAUSE_MODES[in_flight], clear_cache=True)

    async def _abort_requests(self) -> None:
        if requests := list(self._engine.output_processor.request_states):
            await self._engine.abort(requests, internal=True)

    async def _pull(self, watcher: Watcher, stamp: Stamp) -> None:
        newest = await asyncio.to_thread(watcher.newest, 0.0)  # waiting for requests can take long
        stamp = newest or stamp
        self._gate.settled.clear()
        before, self._holds = self._holds, None
        try:
            await self._on_ranks("pull", self._following.address, stamp.version, self._following.timeout)
            await self._engine.update_weight_version(str(stamp.version))
        except ShardwiseError:
            await self._hold_if_all_do(before)
            raise
        else:
            await self._hold_if_all_do(stamp)  # the publisher may have been restarted meanwhile
            self.error = None
            log.info("serving version %d", stamp.version)
        finally:
            self._gate.version = self._holds.version if self._holds else None

    async def _hold_if_all_do(self, stamp: Stamp | None) -> None:
        if stamp and set(await self._on_ranks("holds")) == {str(stamp)}:
            self._holds = stamp

    async def _resume(self) -> None:
        if self._asleep:
            await self._wake_engine(["kv_cache"])
            self._asleep = self._wakes_after_pull = False
        await self._engine.resume_generation()

    async def _sleep(self, sleep: Any, level: int = 1, *arguments: Any, **keywords: Any) -> None:
        async with self._exclusive:
            if self._wakes_after_pull:
                await self._wake_engine(["kv_cache"])  # vLLM sleeps only from being wholly awake
            if level:
                await self._on_ranks("suspend", level > 1)
            if level > 1:
                self._holds = self._gate.version = None
            await sleep(level, *arguments, **keywords)
            self._asleep, self._wakes_after_pull = True, False

    async def _release_cache(self, release: Any, *arguments: Any, **keywords: Any) -> None:
        async with self._exclusive:
            await release(*arguments, **keywords)
            self._asleep = True

    async def _wake_up(self, tags: list[str] | None = None) -> bool:
        """vLLM goes on generating as soon as it is wholly awake, so with no weights the cache waits for a pull."""
        async with self._exclusive:
            if self._holds:
                await self._wake_engine(tags)
                self._asleep = await self._engine.is_sleeping()
                return not self._asleep
            if self._asleep and not self._wakes_after_pull:
                await self._wake_engine(["weights"])
                self._wakes_after_pull = tags != ["weights"]
            return False

    async def _on_ranks(self, method: str, *arguments: object) -> list[Any]:
        return results_of(await self._engine.collective_rpc(NAME, args=(method, list(arguments))))
