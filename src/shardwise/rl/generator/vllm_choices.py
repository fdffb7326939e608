"""Take the nuclei and the experts of a reply from vLLM."""

import os
from typing import Any

import numpy as np
import torch

from shardwise.errors import InputError, RunError
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.model import routing
from shardwise.rl.model.build import on_meta
from shardwise.rl.records.choices import Experts, NucleusLog
from shardwise.weights import device


class NucleusReader:
    """Takes the place of vLLM's handling of one request's log-probabilities, which keeps an object for every id."""

    def __init__(self, request_state: Any) -> None:
        self.logprobs: list[float] = []
        self.log = NucleusLog()
        request_state.logprobs_processor._update_sample_logprobs = self._take

    def _take(self, lists: Any) -> None:
        """Each row has the sampled token, and then the likeliest. Our plug-in puts minus the size for its rank."""
        for ids, logprobs, rank in zip(*lists[:3], strict=True):
            if rank >= 0:
                raise RunError(
                    "this vLLM does not tell among how many ids it drew, so it cannot train with rollout.top_p or "
                    "rollout.top_k; speculative decoding is one cause"
                )
            self.logprobs.append(float(logprobs[0]))
            self.log.add(int(ids[0]), -int(rank), ids[1:])


class RouteReader:
    """Has vLLM record its experts. Its recorder keeps them beside the prefix cache, so cached tokens have theirs."""

    def __init__(self, setup: GeneratorSetup) -> None:
        """Before vLLM starts."""
        self._shape = routing.examine(on_meta(setup.model.path, torch.bfloat16))
        self.needs_plugin = device.current() == device.HOST
        self.arguments: dict[str, Any] = {} if self.needs_plugin else {"enable_return_routed_experts": True}
        if self.needs_plugin:
            if os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] != "0":
                raise InputError("trainer.replay_routing on a CPU needs VLLM_ENABLE_V1_MULTIPROCESSING=0, or unset")
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"

    def connect_scheduler(self, engine: Any) -> None:
        """The scheduler's half of what the plug-in's `record_routing` does in each worker."""
        from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector

        engine.engine_core.engine_core.scheduler.aux_output_connector = AuxOutputSchedulerConnector()

    def experts(self, request_state: Any, count: int) -> Experts:
        """The first `count` that vLLM has reported for a request. It also has entries for layers with no router."""
        chunks = request_state.routed_experts_chunks
        if (found := sum(map(len, chunks))) < count:
            raise RunError(f"vLLM reported the experts of {found} tokens, where it read {count}")
        return np.concatenate(chunks)[:count, self._shape.layers].astype(self._shape.dtype)
