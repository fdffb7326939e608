"""vLLM as the generator of a run."""

import logging
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from shardwise.base import extras
from shardwise.base.memory import MemoryUse, shared_files_unlinked
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.rl.generator import text
from shardwise.rl.generator.adapter_files import read_adapters
from shardwise.rl.generator.engine import NO_TOKENS, Output, connect, first_to_report
from shardwise.rl.generator.settings import BUILTIN_BATCH, GeneratorSetup
from shardwise.rl.generator.vllm_choices import NucleusReader, RouteReader
from shardwise.rl.generator.vllm_loading import loading_arguments, lora_arguments
from shardwise.rl.generator.vllm_prompts import Prompts
from shardwise.rl.model.build import cache_bytes_a_token, on_meta
from shardwise.rl.model.files import read_config
from shardwise.rl.model.lora import Adapters
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import Ids, as_ids, as_reals
from shardwise.rl.records.choices import MOST_LISTED
from shardwise.rl.records.requests import Request, Sampling, StopReason
from shardwise.serving import NAME, checks, environment
from shardwise.serving.settings import DRIVEN, results_of
from shardwise.weights import device
from shardwise.weights.adapters.module import materialise
from shardwise.weights.sync.connection import Pulled
from shardwise.weights.sync.prefetch import Prefetch

_CPU_CACHE_BYTES = range(256 << 20, 8 << 30)
_SHARE_WHEN_SLEEPING, _SHARE_WHEN_ALONE = 0.7, 0.92  # of the device's memory; the second is vLLM's own default
_OUT_OF_MEMORY = re.compile(r"Free memory on device|No available memory|available KV cache memory|Available memory on")

log = logging.getLogger(__name__)


class _Added(NamedTuple):
    state: Any  # vLLM's record of the request. Asking it for outputs instead would cost time at every token
    request: Request
    begun: Ids
    nuclei: NucleusReader | None


class VllmEngine:
    """Each sample is a request with its own seed. The prefix cache reads a group's prompt and earlier turns once."""

    def __init__(self, setup: GeneratorSetup, tokenizer: Any) -> None:
        device.put_first(setup.devices)
        invariant = setup.deterministic and device.kind() != "cpu"
        self._cache_claim = environment.set_variables(setup.name, batch_invariant=invariant)
        self._vllm = extras.load(
            "vllm", "vllm", "generator.engine=vllm, unless generator.python names one that has it,"
        )
        for notice in checks.check_version(self._vllm.__version__):
            log.warning("%s", notice)
        self._routes = RouteReader(setup) if setup.records_routing else None
        arguments = _arguments(setup) | (self._routes.arguments if self._routes else {})
        try:
            with shared_files_unlinked():
                self._llm = self._vllm.LLM(**arguments)
        except ShardwiseError:
            raise
        except (TypeError, ValueError) as error:
            raise _explain_refusal(error, setup) from None
        self._engine, self._tokenizer = self._llm.llm_engine, tokenizer
        self._prompts = Prompts(self._llm.renderer, Vision(setup.model.path, setup.model.image_options))
        self._added: dict[int, _Added] = {}
        self._asleep: set[str] = set()
        self._restricted: object = None
        self._reports_nuclei = False
        if device.current() == device.HOST:
            self._on_ranks("allow_prompts_in_parts")
        if self._routes and self._routes.needs_plugin:
            self._on_ranks("record_routing")
            self._routes.connect_scheduler(self._engine)
        self._lora = _Lora(setup, self._llm, device.dtype_named(arguments["dtype"])) if setup.lora.rank else None
        if arguments["model_loader_extra_config"] == DRIVEN:
            options = setup.budget, setup.transport, setup.delta, setup.relay
            for notice in self._on_ranks("prepare", setup.name, *options)[0]:
                log.warning("%s", notice)

    @property
    def capacity(self) -> int:
        return int(self._engine.vllm_config.scheduler_config.max_num_seqs)

    def add(self, id: int, request: Request, begun: Ids = NO_TOKENS, turn: int | None = None) -> None:
        self._restrict(request.sampling)
        if request.sampling.keeps_nuclei and not self._reports_nuclei:
            self._on_ranks("report_nucleus_sizes")
            self._reports_nuclei = True
        prompt, parameters = self._prompts.render(request, begun), self._parameters(request, len(begun))
        adapter = self._lora.request if self._lora else None
        name = self._engine.add_request(str(id), prompt, parameters, lora_request=adapter)
        state = self._engine.output_processor.request_states[name]
        self._added[id] = _Added(state, request, begun, NucleusReader(state) if request.sampling.keeps_nuclei else None)

    def abort(self, id: int) -> Output:
        state = self._added[id].state
        self._engine.abort_request([str(id)])
        return self._output(id, state.detokenizer.output_token_ids, state.logprobs_processor.logprobs, None)

    def step(self) -> list[Output]:
        outputs = []
        for ended in self._engine.step():
            (completion,) = ended.outputs
            if completion.finish_reason not in ("stop", "length") or not completion.token_ids:
                raise RunError(f"vLLM ended a request with the reason {completion.finish_reason}")
            id, reason = int(ended.request_id), completion.finish_reason
            outputs.append(self._output(id, list(completion.token_ids), completion.logprobs, reason))
        return outputs

    def queued(self) -> list[int]:
        return [id for id in self._added if not self._added[id].state.detokenizer.output_token_ids]

    def start_fetch(self, address: str, version: int, timeout: float) -> None:
        if self._lora:
            self._lora.prefetch.start(address, version, timeout)
        else:
            self._on_ranks("start_fetch", address, version, timeout)

    def has_fetched(self) -> bool:
        return self._lora.prefetch.has_ended() if self._lora else all(self._on_ranks("has_fetched"))

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        if self._lora:
            pulled = [self._lora.pull(address, version, timeout)]
        else:
            pulled = msgspec.convert(self._on_ranks("pull", address, version, timeout), list[Pulled])
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM could not reset its prefix cache")
        self._engine.reset_encoder_cache()
        return Pulled.together(pulled)

    def give_back_weights(self) -> None:
        """It always has a copy."""

    def disconnect(self) -> None:
        if self._lora:
            self._lora.connection.close()
        self._on_ranks("disconnect")

    def sleep(self) -> None:
        """With LoRA the base weights wait on the host, as no pull would bring them back."""
        if self._asleep != {"weights", "kv_cache"}:
            if self._asleep:
                self._wake("kv_cache")  # vLLM sleeps only from being wholly awake
            self._on_ranks("suspend", not self._lora)
            self._llm.sleep(level=1 if self._lora else 2)
            self._asleep = {"weights", "kv_cache"}

    def wake_weights(self) -> None:
        self._wake("weights")

    def wake_cache(self) -> None:
        self._wake("kv_cache")

    def memory_holders(self) -> list[MemoryUse]:
        return [MemoryUse("weights", device.kind(), max(self._on_ranks("weight_bytes")), "generator.tp")]

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._llm.wake_up([part])
            self._asleep.remove(part)

    def _on_ranks(self, method: str, *arguments: object) -> list[Any]:
        return results_of(self._llm.collective_rpc(NAME, args=(method, list(arguments))))

    def _restrict(self, sampling: Sampling) -> None:
        """Which ids may be drawn is a setting of the whole engine."""
        restriction = sampling.vocabulary, list(sampling.banned)
        if restriction != self._restricted:
            if self._added:
                raise RunError("requests that vLLM serves together must have one vocabulary and the same banned ids")
            self._on_ranks("restrict", *restriction)
            self._restricted = restriction

    def _output(self, id: int, tokens: list[int], candidates: Any, reason: StopReason | None) -> Output:
        state, request, begun, reader = self._added.pop(id)
        sampling = request.sampling
        if reader:
            logprobs = reader.logprobs
        else:
            logprobs = [each[token].logprob for token, each in zip(tokens, candidates, strict=True)]
        if tokens and tokens[-1] in sampling.eos_ids:
            reason = "eos"
        if len(begun) and sampling.stop:  # vLLM does not see a stop string that starts among the earlier tokens
            straddling = [*begun.tolist(), *tokens[: text.tokens_a_stop_spans(sampling.stop)]]
            if stop := text.first_stop(self._tokenizer, straddling, len(begun), sampling.stop):
                tokens, logprobs, reason = tokens[: stop - len(begun)], logprobs[: stop - len(begun)], "stop"
        nuclei, experts = reader.log.nuclei().first(len(tokens)) if reader else None, None
        if self._routes and sampling.trained and tokens:
            read = len(request.prompt) + len(begun) + len(tokens) - 1
            experts = self._routes.experts(state, read - first_to_report(request, len(begun)))
        return Output(id, as_ids(tokens), as_reals(logprobs), reason, nuclei, experts)

    def _parameters(self, request: Request, begun: int) -> Any:
        """A reply that goes on gets another seed, or it would draw with the numbers of its first tokens again."""
        sampling = request.sampling
        seed = xxhash.xxh3_64_intdigest(f"{request.seed} {begun}".encode()) if begun else request.seed
        return self._vllm.SamplingParams(
            temperature=sampling.temperature,
            top_p=max(sampling.top_p, 1e-9),
            top_k=sampling.top_k or 0,
            seed=seed >> 1,
            max_tokens=sampling.max_new_tokens - begun,
            stop=list(sampling.stop),
            stop_token_ids=list(sampling.eos_ids),
            ignore_eos=True,  # ours are the only ones
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            logprobs=min(MOST_LISTED, sampling.vocabulary) if sampling.keeps_nuclei else 0,
            routed_experts_prompt_start=first_to_report(request, begun),
            output_kind=self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )


class _Lora:
    """Adapters are small, so this process pulls them whole, and hands them to vLLM as it takes any other."""

    def __init__(self, setup: GeneratorSetup, llm: Any, dtype: torch.dtype) -> None:
        self._engine = llm.llm_engine
        self._adapters = Adapters(on_meta(setup.model.path, dtype), setup.lora, dtype)
        materialise(self._adapters, device.HOST)
        self.connection = connect(self._adapters, setup)
        self.prefetch = Prefetch(self.connection)
        self.request: Any = None
        if setup.files:
            read_adapters(self._adapters, setup.files.adapter)
            self._hand_over()

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        pulled = self.connection.pull(address, version, timeout)
        self._hand_over()
        return pulled

    def _hand_over(self) -> None:
        from vllm.lora.request import LoRARequest

        before = self.request
        if before:
            self._engine.remove_lora(before.lora_int_id)
        with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
            self._adapters.write(Path(folder))
            number = before.lora_int_id + 1 if before else 1
            self.request = LoRARequest(
                f"adapter {number}", number, folder, is_3d_lora_weight=bool(self._adapters.facts.experts)
            )
            self._engine.add_lora(self.request)


def _arguments(setup: GeneratorSetup) -> dict[str, Any]:
    on, settings = device.current(), setup.generator
    dtype = device.compute_dtype(setup.model.dtype, on)
    chosen: dict[str, Any] = {"max_model_len": setup.longest, "enable_prefix_caching": True, "use_tqdm_on_load": False}
    if on != device.HOST:
        checks.check_on_accelerator(device.dtype_name(dtype), setup.lora.rank)
    if settings.batch:
        chosen["max_num_seqs"] = settings.batch
    if on == device.HOST:  # where it would take most of the RAM
        wanted = cache_bytes_a_token(read_config(Path(setup.model.path)), dtype.itemsize) * (setup.longest + 128)
        least, most = _CPU_CACHE_BYTES.start, _CPU_CACHE_BYTES.stop
        cache = max(least, 2 * wanted, min(most, wanted * (settings.batch or BUILTIN_BATCH)))
        chosen |= {"enforce_eager": True, "kv_cache_memory_bytes": cache}
    else:
        chosen |= _memory_arguments(setup, on)
    if setup.lora.rank:
        chosen |= lora_arguments(setup, dtype, on_a_cpu=on == device.HOST)
    chosen |= settings.engine_args
    if setup.model.context:
        chosen["hf_overrides"] = {"max_position_embeddings": setup.model.context, **chosen.get("hf_overrides", {})}
    if on == device.HOST and not chosen["enforce_eager"]:
        log.warning("enforce_eager stays on: on a CPU, a compiled graph would keep the first weights")
        chosen["enforce_eager"] = True
    return {
        **chosen,
        "model": setup.model.path,
        "dtype": device.dtype_name(dtype),
        "tensor_parallel_size": settings.tp,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MOST_LISTED,
        **loading_arguments(setup),
    }


def _memory_arguments(setup: GeneratorSetup, on: torch.device) -> dict[str, Any]:
    """vLLM is told a share of all the accelerator's memory, for its weights, activations and cache together."""
    chosen: dict[str, Any] = {}
    if setup.sleeps:
        chosen = {"enable_sleep_mode": True, "gpu_memory_utilization": _SHARE_WHEN_SLEEPING}
    if setup.memory is not None:
        most = _SHARE_WHEN_SLEEPING if setup.sleeps else _SHARE_WHEN_ALONE
        chosen["gpu_memory_utilization"] = min(most, setup.memory / device.total_bytes(on))
    return chosen


def _explain_refusal(error: Exception, setup: GeneratorSetup) -> ShardwiseError:
    """vLLM raises the same error for a bad argument, a model that it cannot run, and too little memory."""
    if _OUT_OF_MEMORY.search(str(error)):
        return RunError(f"vLLM has too little memory; its settings go in generator.engine_args. It says: {error}")
    if setup.generator.engine_args:
        return InputError(f"vLLM refused the model or its arguments (generator.engine_args): {error}")
    return InputError(f"vLLM refused the model: {error}")
