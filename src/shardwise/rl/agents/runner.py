"""Runs episodes on one event loop, in a worker or in the caller's process, as the pool orders."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from shardwise.base import extras, plugins, threads
from shardwise.base.text import encodable
from shardwise.errors import RunError
from shardwise.rl.agents.agents import Agent
from shardwise.rl.agents.blocking import Threads
from shardwise.rl.agents.board import Board, current_episode
from shardwise.rl.agents.episode import Episode, Model
from shardwise.rl.agents.orders import Abandon, Asked, Begin, Deliver, Ended, News, Order, Withdrawn
from shardwise.rl.agents.policy import Policy
from shardwise.rl.records.requests import Request, Response
from shardwise.rl.records.results import BadResultError
from shardwise.rl.records.trajectory import Trajectory

if TYPE_CHECKING:
    from shardwise.rl.agents.gateway import Gateway

_PULSE_SECONDS = 0.05

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Running:
    task: "asyncio.Task[None]"
    awaited: dict[int, "asyncio.Future[Response]"] = field(default_factory=dict)  # by turn
    key: str | None = None  # at the gateway
    abandoned: bool = False


class Runner:
    """To be made and used on its loop. `tell` is given its news, and `failures` any error that is not an episode's."""

    def __init__(self, model: Model, board: Board, tell: Callable[[News], object], failures: threads.Failures) -> None:
        self._model, self._tell, self._failures = model, tell, failures
        self._loop, self._threads = asyncio.get_running_loop(), Threads(board)
        self._running: dict[int, _Running] = {}
        self._gateway: Gateway | None = None
        self._admitting = threading.Lock()
        self._warned = False
        board.watch(self._loop)
        self._loop.set_default_executor(self._threads)
        self._pulse = threads.start_task("pulse", _keep_stepping(), errors_to=failures)

    def obey(self, orders: Iterable[Order], agent_of: Callable[[int], Agent]) -> None:
        for order in orders:
            running = self._running.get(order.episode)
            if isinstance(order, Begin):
                contextvars.copy_context().run(self._begin, order, agent_of(order.episode))
            elif running and isinstance(order, Deliver):
                if (reply := running.awaited.get(order.turn)) and not reply.done():
                    reply.set_result(order.response)
            elif running and isinstance(order, Abandon):
                running.abandoned = True
                self._loop.call_soon_threadsafe(running.task.cancel)  # after its first step, or it could not tell

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()

    def _begin(self, order: Begin, agent: Agent) -> None:
        current_episode.set(order.episode)
        task = threads.start_task("episode", self._run(order, agent), errors_to=self._failures)
        self._running[order.episode] = _Running(task)

    async def _run(self, order: Begin, agent: Agent) -> None:
        number, running = order.episode, self._running[order.episode]
        generate = partial(self._generate, number, running)
        episode = Episode(self._model, order.example.unpack(), order.seed, order.sampling, generate)
        try:
            ended = Ended(number, await self._play(episode, agent, running))
        except BadResultError as error:
            ended = Ended(number, None, encodable(str(error)))
        except GeneratorExit:
            raise
        except BaseException as error:  # such as `sys.exit` in the user's code
            ended = Ended(number, None, encodable(plugins.describe_failure(error)))
        self._end(number, episode, running)
        calls = self._threads.calls_of(number) if running.abandoned else []
        while not all(call.done() for call in calls):
            await asyncio.sleep(_PULSE_SECONDS)
        self._tell(ended)

    async def _play(self, episode: Episode, agent: Agent, running: _Running) -> Trajectory:
        try:
            score = await agent.play(episode, Policy(episode, partial(self._admit, episode, running)), self._threads)
        except Exception as error:
            # Any error counts after a limit, as a client raises one of its own for it.
            if not episode.limit or isinstance(error, BadResultError):
                raise
            score = None
            while running.awaited:  # replies that were asked for within the limit, beside the call that met it
                await asyncio.wait(running.awaited.values())
        trajectory = episode.trajectory(score)
        if episode.limit and not trajectory.spans and not self._warned:
            self._warned = True
            log.warning(
                "%s, and perhaps later rows: the episode's first prompt fills the context", episode.example.where
            )
        return trajectory

    async def _generate(self, number: int, running: _Running, turn: int, request: Request) -> Response:
        reply = running.awaited[turn] = asyncio.Future[Response]()
        self._tell(Asked(number, turn, request))
        del request  # the tree has its tokens
        try:
            return await reply
        except asyncio.CancelledError:
            self._tell(Withdrawn(number, turn))
            raise
        finally:
            del running.awaited[turn]

    def _end(self, number: int, episode: Episode, running: _Running) -> None:
        del self._running[number]
        with self._admitting:
            episode.ended = True
            if self._gateway and running.key:
                self._gateway.dismiss(running.key)
        for reply in running.awaited.values():
            if not reply.done():
                reply.set_exception(RunError("this policy's episode has ended"))

    def _admit(self, episode: Episode, running: _Running, policy: Policy) -> tuple[str, str]:
        """On any thread."""
        with self._admitting:
            if self._gateway is None:
                for module in ("starlette", "uvicorn"):
                    extras.require(module, "gateway", "policy.base_url")
                from shardwise.rl.agents.gateway import Gateway

                # In a context of its own, as its tasks are not this episode's.
                self._gateway = contextvars.Context().run(Gateway, self._loop, self._failures)
            if running.key is None:
                if episode.ended:
                    raise RunError("this policy's episode has ended")
                running.key = self._gateway.admit(policy)
            return self._gateway.base_url, running.key


async def _keep_stepping() -> None:
    """So that a loop which takes no step is one that is held up."""
    while True:
        await asyncio.sleep(_PULSE_SECONDS)
