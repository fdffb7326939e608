"""One generator replica, as the driver sees it."""

from collections.abc import Iterator

from shardwise.base.memory import MemoryUse
from shardwise.errors import RunError
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.engine import Engine, Finished
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.generator.vllm import VllmEngine
from shardwise.rl.records.rollout import Request, Sampling
from shardwise.weights import device
from shardwise.weights.sync.connection import Pulled


class GeneratorWorker:
    """A fresh start, a resume and a replacement all begin with a pull."""

    memory_remainder = ("the KV cache and activations", "generator.batch, rollout.max_new_tokens")

    def __init__(self, setup: GeneratorSetup) -> None:
        self._name = setup.name
        if setup.deterministic and setup.generator.engine == "builtin":  # vLLM has a mode of its own
            device.make_deterministic()
        self._engine: Engine = VllmEngine(setup) if setup.generator.engine == "vllm" else BuiltinEngine(setup)
        if device.current() == device.HOST:  # vLLM chooses by itself, and its interpreter may have another torch
            device.refuse_unusable_gpu()
        self._version = 0 if setup.from_files else None
        self._pulled = Pulled(0, 0)
        if setup.sleeps:
            self.sleep()

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        """If it holds that version already, this only reports the pull that brought it."""
        if self._version != version:
            self._version = None
            self._pulled, self._version = self._engine.pull(address, version, timeout), version
        return self._pulled

    def disconnect(self) -> None:
        self._engine.disconnect()

    def generate(self, requests: list[Request], sampling: Sampling, version: int) -> Iterator[Finished]:
        if self._version != version:
            raise RunError(f"{self._name} was asked to sample from version {version}, but holds {self._version}")
        return self._engine.generate(requests, sampling, version)

    def sleep(self) -> None:
        self._version = None
        self._engine.sleep()

    def wake_weights(self) -> None:
        self._engine.wake_weights()

    def wake_cache(self) -> None:
        self._engine.wake_cache()

    def memory_holders(self) -> list[MemoryUse]:
        return self._engine.memory_holders()
