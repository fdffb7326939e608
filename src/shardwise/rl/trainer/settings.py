import math
from typing import Annotated, Literal

from msgspec import Meta

from shardwise.base.settings import Count, CountOrZero, Fraction, Positive, PositiveOrZero, Section, Size, Text, doc

Tier = Literal["none", "host", "disk"]
DEFAULT_MICRO_BATCH_TOKENS = 4096
_Beta = Annotated[float, Meta(ge=0, lt=1)]


class OptimSettings(Section, frozen=True):
    lr: Annotated[PositiveOrZero, doc("peak learning rate of AdamW")] = 1e-6
    schedule: Annotated[Literal["constant", "linear", "cosine"], doc("how it falls after the warm-up")] = "constant"
    warmup_steps: Annotated[CountOrZero, doc("steps over which it rises to the peak")] = 0
    warmup_fraction: Annotated[Fraction, doc("the same as a part of all steps, if `optim.warmup_steps` is 0")] = 0.0
    final_lr_fraction: Annotated[Fraction, doc("the part of the peak that a schedule falls towards")] = 0.0
    betas: Annotated[tuple[_Beta, _Beta], doc("decay of the two moments")] = (0.9, 0.999)
    eps: Annotated[Positive, doc("added to the denominator")] = 1e-8
    weight_decay: Annotated[PositiveOrZero, doc("decoupled weight decay")] = 0.0
    max_grad_norm: Annotated[Positive | None, doc("gradients are clipped to this norm")] = 1.0

    def lr_at(self, step: int, steps: int) -> float:
        """A function of the step alone, from 1, so there is no scheduler to save. No step has a rate of 0."""
        warmup = self.warmup_steps or int(self.warmup_fraction * steps)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - 1 - warmup) / (steps - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        return self.lr * (1 - (1 - left) * (1 - self.final_lr_fraction))


class TeacherSettings(Section, frozen=True):
    path: Annotated[Text | None, doc("hub name or folder of a model to distil, with the same tokenizer")] = None
    coef: Annotated[
        PositiveOrZero, doc("a token's advantage gains this times the teacher's log-probability less the sampled one")
    ] = 1.0
    clip: Annotated[Positive | None, doc("that difference counts up to this, in either direction")] = None


class CriticSettings(Section, frozen=True):
    path: Annotated[
        Text | None, doc("hub name or folder that the critic starts from; by default the model, with a zero head")
    ] = None
    lr: Annotated[PositiveOrZero, doc("its peak learning rate; all else in `optim` applies to it too")] = 1e-5
    warmup: Annotated[CountOrZero, doc("how many first steps train only the critic")] = 0


class OffloadSettings(Section, frozen=True):
    optimizer: Annotated[Tier, doc("where AdamW's moments rest")] = "none"
    optimizer_fraction: Annotated[Fraction, doc("the part of the moments that rests there; the rest stays")] = 1.0
    params: Annotated[Tier, doc("where the master weights rest; unless `none`, gradients rest on the host")] = "none"
    reference: Annotated[Tier, doc("where the reference model rests")] = "none"
    teacher: Annotated[Tier, doc("where the teacher rests")] = "none"
    reward_model: Annotated[Tier, doc("where a reward model rests")] = "none"
    activations: Annotated[Literal["none", "host"], doc("where activations wait for the backward pass")] = "none"
    parked: Annotated[
        Literal["host", "disk"] | None,
        doc("where state waits while a colocated generator runs; by default the host, or on a CPU the disk"),
    ] = None
    budget: Annotated[Size, doc("memory through which offloaded state streams")] = "128MiB"
    dir: Annotated[Text | None, doc("folder for `disk`; by default the run folder")] = None


class TrainerSettings(Section, frozen=True):
    backend: Annotated[Literal["fsdp", "megatron"], doc("what trains the policy: FSDP2 or Megatron Core")] = "fsdp"
    ranks: Annotated[Count, doc("trainer processes in all")] = 1
    tp: Annotated[Count, doc("of those, how many split each layer's work between them")] = 1
    cp: Annotated[Count, doc("of those, how many share each packed row, so that a sample may outgrow a device")] = 1
    ep: Annotated[Count, doc("of those, how many split each layer's experts, and send tokens to each other")] = 1
    pp: Annotated[Count, doc("pipeline stages, each with some of the layers; Megatron only")] = 1
    replicas: Annotated[Count, doc("hybrid sharding: how many equal sets of ranks each hold the whole model")] = 1
    micro_batch_tokens: Annotated[
        Count | None,
        doc("most tokens in one forward pass; by default 4096 times `trainer.cp`, and a longer sample goes alone"),
    ] = None
    gradient_checkpointing: Annotated[bool, doc("compute each layer again in the backward pass, to save memory")] = True
    replay_routing: Annotated[bool, doc("send each token to the experts that the generator chose for it")] = False
    offload: OffloadSettings = OffloadSettings()

    @property
    def mesh_shape(self) -> tuple[int, int, int]:
        """Replicas, FSDP shards and tensor-parallel ranks, in the order that ranks are numbered."""
        return self.replicas, self.ranks // (self.replicas * self.tp), self.tp

    @property
    def expert_mesh_shape(self) -> tuple[int, int, int]:
        """The same ranks as they hold experts: replicas, FSDP shards and expert-parallel ranks."""
        return self.replicas, self.ranks // (self.replicas * self.ep), self.ep

    @property
    def row_mesh_shape(self) -> tuple[int, int, int]:
        """The same ranks as they take data: shares, context-parallel ranks and tensor-parallel ranks."""
        return self.ranks // (self.cp * self.tp), self.cp, self.tp

    @property
    def most_tokens(self) -> int:
        """In one micro-batch, over all the ranks that share it."""
        return self.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS * self.cp
