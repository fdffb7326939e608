"""A Megatron Core `GPTModel` as a state, under Hugging Face's names."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.errors import InputError
from shardwise.weights.adapters.megatron import refusals, training
from shardwise.weights.adapters.megatron.names import EMBEDDING, HEAD, ParameterMap, map_parameters
from shardwise.weights.adapters.module import unwrap
from shardwise.weights.adapters.shard import Shard

# Its probability is exactly 0. Unlike minus infinity it gives no NaN in an entropy, and it fits in fp16.
_PADDING_LOGIT = -30_000.0


class _Values(NamedTuple):
    """A tensor that holds a flat range of a parameter."""

    map: ParameterMap
    tensor: torch.Tensor
    start: int


class MegatronModel(nn.Module):
    """A state for this rank's `GPTModel`, or its virtual pipeline stages, of the model that `config` describes.

    The stages may be in Megatron's DDP. `config` is the transformers config. It gives the names, and the vocabulary
    without its padding, to which the model gives no probability from now on.
    """

    # Whether each data-parallel rank stands for its own range alone, also where its copy of the others' is current.
    # A caller's own loop may publish from one copy only, so there it is off.
    divides_copies = False

    def __init__(self, model: nn.Module | Sequence[nn.Module], config: Any) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.stages = nn.ModuleList([model] if isinstance(model, nn.Module) else model)
        for stage in self._unwrapped():
            refusals.check_settings(stage, config)
        with torch.device("meta"):
            self._counterpart = [AutoModelForCausalLM.from_config(config)]  # in a list, so not a submodule
        for stage in self._unwrapped():
            if stage.post_process and stage.vocab_size > config.vocab_size:
                bar = partial(_bar_padding, config.vocab_size, stage.vocab_size, stage.pg_collection.tp.rank())
                stage.output_layer.register_forward_hook(bar)

    @property
    def counterpart(self) -> Any:
        """The same model in transformers, with no memory."""
        return self._counterpart[0]

    @property
    def parallel_sizes(self) -> list[int]:
        return refusals.parallel_sizes(self._unwrapped()[0].config)

    def parameter_maps(self) -> dict[torch.Tensor, ParameterMap]:
        shapes = {name: tuple(tensor.shape) for name, tensor in self.counterpart.state_dict().items()}
        return {key: each for stage in self._unwrapped() for key, each in map_parameters(stage, shapes).items()}

    def logical_state(self, optimizer: Any = None) -> dict[str, list[Shard]]:
        """This rank's share of the weights as of the last step: the parameters, or the masters of `optimizer`."""
        by_range = self.divides_copies or optimizer is not None  # a rank has the masters of its own range only
        ddps = [each for each in self._ddps() if by_range or each.use_forward_hook]
        ranges = training.own_ranges(ddps)
        members = {each.parameter: each for each in training.members(optimizer)} if optimizer is not None else {}
        held = []
        for parameter, mapped in self.parameter_maps().items():
            if is_second_copy(parameter):
                continue
            if member := members.get(parameter):
                held.append(_Values(mapped, member.master, member.start))
            else:
                own = ranges.get(parameter, slice(0, None))
                held.append(_Values(mapped, parameter.detach().view(-1)[own], own.start))
        return self._by_name(held)

    def state_to_fill(self, optimizer: Any = None) -> dict[str, list[Shard]]:
        """The whole parameters, and each copy that an optimizer would write back over them at its next step."""
        return self._by_name(self._every_copy(optimizer))

    def prepare_to_fill(self, optimizer: Any = None) -> None:
        """Let no gather overwrite the new values, and zero the padding, which may be memory that was never set."""
        training.finish_gathering(self._ddps())
        for mapped, tensor, start in self._every_copy(optimizer):
            mapped.padding(tensor, start).zero_()

    def _unwrapped(self) -> list[Any]:
        return list(map(unwrap, self.stages))

    def _ddps(self) -> list[Any]:
        """Also those that the caller has left out."""
        if all(map(training.is_ddp, self.stages)):
            return list(self.stages)
        stages = self._unwrapped()
        found = [ddp for ddp in training.living_ddps() if unwrap(ddp) in stages]
        if not found and gc.get_freeze_count() and any(hasattr(each, "main_grad") for each in self.parameters()):
            raise InputError(
                "gc.freeze() hides this model's DDP wrappers; give MegatronModel those, not what they wrap"
            )
        return found

    def _every_copy(self, optimizer: Any) -> Iterator[_Values]:
        maps = self.parameter_maps()
        yield from (_Values(mapped, parameter, 0) for parameter, mapped in maps.items())
        optimizers = training.living_optimizers() + ([] if optimizer is None else training.links(optimizer))
        members = [
            each for link in dict.fromkeys(optimizers) for each in training.members(link) if each.parameter in maps
        ]
        if (
            not members
            and gc.get_freeze_count()
            and any(getattr(each, "main_param", None) is not None for each in maps)
        ):
            raise InputError("gc.freeze() hides this model's optimizer, whose masters would stay stale; load before it")
        for member in members:
            if "master_param" in member.state and member.master.dtype != torch.float32:
                raise InputError(
                    "use_precision_aware_optimizer keeps masters in a form of its own, which would stay stale; "
                    "load before its first step"
                )
            yield from (_Values(maps[member.parameter], copy, member.start) for copy in member.copies)

    def _by_name(self, held: Iterable[_Values]) -> dict[str, list[Shard]]:
        state: dict[str, list[Shard]] = defaultdict(list)
        for mapped, tensor, start in held:
            for name, shard in mapped.shards(tensor, start):
                state[name].append(shard)
        if self._unwrapped()[0].share_embeddings_and_output_weights and EMBEDDING in state:
            state[HEAD] = state[EMBEDDING]
        return state


def is_second_copy(parameter: torch.Tensor) -> bool:
    """Whether it is the last pipeline stage's copy of a tied embedding, which Megatron keeps equal to the first's."""
    return bool(getattr(parameter, "shared", False))


def _bar_padding(vocabulary: int, padded: int, tp_rank: int, _layer: object, _inputs: object, output: Any) -> None:
    """Out of autograd's sight, which saves a copy of the logits: with no probability, padding has no gradient."""
    logits = output[0].data
    first = 0 if logits.shape[-1] == padded else tp_rank * logits.shape[-1]
    logits[..., max(0, vocabulary - first) :].fill_(_PADDING_LOGIT)
