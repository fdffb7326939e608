"""One generator replica, as the driver sees it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import numpy as np
import transformers
from msgspec.structs import replace

from shardwise.base.memory import MemoryUse
from shardwise.errors import RunError
from shardwise.rl.generator import text
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.engine import NO_TOKENS, Engine, Output
from shardwise.rl.generator.messages import Coming, Finishing, News, Siblings
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.generator.vllm import VllmEngine
from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.choices import Experts
from shardwise.rl.records.requests import Drawn, Request, Response
from shardwise.weights import device
from shardwise.weights.sync.connection import Pulled

_FETCH_POLL_SECONDS = 0.02


@dataclass
class _OpenReply:
    request: Request
    turn: int | None
    parts: list[Drawn] = field(default_factory=list)
    prompt_experts: Experts | None = None

    @property
    def tokens(self) -> Ids:
        return np.concatenate([NO_TOKENS, *(part.tokens for part in self.parts)])

    def extend(self, output: Output, version: int) -> None:
        """Add a part. The experts that read a token become the entry of the next one, which they predicted."""
        experts = None
        if output.experts is not None:
            read = np.sort(output.experts)  # so that equal choices are equal arrays
            of_prompt, experts = np.split(read, [len(read) - len(output.tokens)])
            if not self.parts:
                unpredicted = 0 if self.request.routed else 1  # the very first token
                self.prompt_experts = np.pad(of_prompt, [(unpredicted, 0), (0, 0), (0, 0)])
        self.parts.append(Drawn(output.tokens, output.logprobs, version, output.nuclei, experts))


class GeneratorWorker:
    """Takes requests at any time, and keeps each reply until it has ended, whatever happens to the weights meanwhile.

    It starts held: it gives its engine nothing until `resume`. Only a held replica that has come to rest may sleep.
    """

    memory_remainder = ("the KV cache and activations", "generator.batch, rollout.max_new_tokens")

    def __init__(self, setup: GeneratorSetup) -> None:
        self._name = setup.name
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model.path, trust_remote_code=False)
        if setup.deterministic and setup.generator.engine == "builtin":  # vLLM has a mode of its own
            device.make_deterministic()
        kind = VllmEngine if setup.generator.engine == "vllm" else BuiltinEngine
        self._engine: Engine = kind(setup, self._tokenizer)
        if device.current() == device.HOST:  # vLLM chooses by itself, and its interpreter may have another torch
            device.refuse_unusable_gpu()
        self._version = setup.files.version if setup.files else None
        self._pulled = Pulled(0, 0)

        self._replies: dict[int, _OpenReply] = {}
        self._in_engine: set[int] = set()
        self._ended: dict[int, Response] = {}  # that the driver has not been told of
        self._held = True
        self._busy, self._idle = asyncio.Event(), asyncio.Event()
        self._stir()
        if setup.sleeps:
            self.sleep()

    async def serve(self) -> AsyncIterator[News]:
        """Run the engine for as long as the replica lives. Other calls are answered between its steps."""
        capacity = None
        while True:
            await self._busy.wait()
            if self._in_engine:
                for output in self._engine.step():
                    self._take(output)
            if self._ended or capacity != self._engine.capacity:
                ended, self._ended, capacity = self._ended, {}, self._engine.capacity
                yield News(ended, capacity)
            if not self._in_engine:
                self._busy.clear()
                self._idle.set()
            await asyncio.sleep(0)

    def add(self, groups: list[Siblings]) -> None:
        for group in groups:
            for id, seed in group.seeds.items():
                self._replies[id] = _OpenReply(replace(group.request, seed=seed), group.turn)
                if not self._held:
                    self._start(id)

    def abort(self, id: int) -> None:
        """Drop a reply that nobody wants any more. It may have ended already."""
        self._replies.pop(id, None)
        if id in self._in_engine:
            self._in_engine.remove(id)
            self._engine.abort(id)

    def hold(self, finishing: Finishing) -> None:
        """Start no more replies, and take those that are not to be finished out of the engine."""
        self._held = True
        if finishing != "all":
            for id in self._engine.queued() if finishing == "begun" else sorted(self._in_engine):
                self._take(self._engine.abort(id))

    async def come_to_rest(self, finishing: Finishing = "all", coming: Coming | None = None) -> None:
        """After `hold`. Returns once the engine is empty, and the driver has all that it finished.

        Args:
            finishing: as for `hold`, but only once the version has been fetched. Until then the engine goes on.
            coming: the version to fetch.
        """
        if coming:
            self._engine.start_fetch(coming.address, coming.version, coming.timeout)
            while not self._engine.has_fetched():
                await asyncio.sleep(_FETCH_POLL_SECONDS)
        self.hold(finishing)
        await self._idle.wait()

    def resume(self) -> None:
        if self._version is None:
            raise RunError(f"{self._name} was asked to sample, but holds no weights")
        self._held = False
        for id in self._replies:
            if id not in self._in_engine:
                self._start(id)

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """If it holds that version already, this only reports the pull that brought it."""
        if self._version != version:
            self._give_up_weights()
            self._pulled, self._version = self._engine.pull(address, version, timeout), version
        return self._pulled

    def give_back_weights(self) -> None:
        self._give_up_weights()
        self._engine.give_back_weights()

    def disconnect(self) -> None:
        self._engine.disconnect()

    def sleep(self) -> None:
        self._give_up_weights()
        self._engine.sleep()

    def wake_weights(self) -> None:
        self._engine.wake_weights()

    def wake_cache(self) -> None:
        self._engine.wake_cache()

    def memory_holders(self) -> list[MemoryUse]:
        return self._engine.memory_holders()

    def _give_up_weights(self) -> None:
        if self._in_engine:
            raise RunError(f"{self._name} cannot change its weights in the middle of {len(self._in_engine)} replies")
        self._version = None

    def _start(self, id: int) -> None:
        reply = self._replies[id]
        self._engine.add(id, reply.request, reply.tokens, reply.turn)
        self._in_engine.add(id)
        self._stir()

    def _stir(self) -> None:
        self._idle.clear()
        self._busy.set()

    def _take(self, output: Output) -> None:
        """Note what the engine sampled for a reply that has left it."""
        assert self._version is not None
        self._in_engine.remove(output.id)
        reply = self._replies[output.id]
        if len(output.tokens):
            reply.extend(output, self._version)
        if output.stop_reason:
            del self._replies[output.id]
            seen = text.completion(self._tokenizer, reply.tokens, output.stop_reason, reply.request.sampling.stop)
            self._ended[output.id] = Response(reply.parts, output.stop_reason, seen, reply.prompt_experts)
