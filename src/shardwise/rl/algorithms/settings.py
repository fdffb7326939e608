from typing import Annotated, Literal

from shardwise.base.settings import Count, CountOrZero, Fraction, Positive, PositiveOrZero, Section, Text, doc

ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce", "reinforce++", "reinforce++_baseline", "gae")
LOSSES = ("ppo", "gspo", "cispo")
SFT = "sft"  # a loss too, but one that needs no samples
VALUE = "value"  # the critic's loss
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
KLEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k3+"]


def _choices(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names) + ", or `file.py:function`"


class AlgorithmSettings(Section, frozen=True):
    advantage: Annotated[Text, doc(_choices(ADVANTAGES))] = "grpo"
    loss: Annotated[Text, doc(_choices((*LOSSES, SFT)))] = "ppo"
    aggregation: Annotated[
        Aggregation | None, doc("how tokens' losses are averaged; by default as the advantage's or loss's paper has it")
    ] = None
    clip_low: Annotated[PositiveOrZero, doc("the probability ratio is clipped below at 1 minus this")] = 0.2
    clip_high: Annotated[PositiveOrZero, doc("the probability ratio is clipped above at 1 plus this")] = 0.2
    dual_clip: Annotated[Positive | None, doc("`ppo`: the largest ratio that counts for a negative advantage")] = None
    kl_coef: Annotated[PositiveOrZero, doc("weight of the KL term; above 0, a frozen reference is loaded")] = 0.0
    kl: Annotated[KLEstimator, doc("its estimator; with `+`, that value with the gradient of `k2`")] = "k3"
    kl_reward: Annotated[
        PositiveOrZero, doc("each token's reward loses this times its KL to the reference, which is then loaded")
    ] = 0.0
    kl_reward_estimator: Annotated[Literal["k1", "k2", "k3", "abs"], doc("the estimator of that KL")] = "k1"
    gamma: Annotated[Fraction, doc("`gae` and `reinforce++`: the discount from one sampled token to the next")] = 1.0
    lam: Annotated[Fraction, doc("`gae`: at 1 a token's advantage trusts the rewards alone, at 0 the next value")] = 1.0
    value_clip: Annotated[Positive | None, doc("a critic's value is clipped this far from its old one")] = 0.5
    entropy_coef: Annotated[PositiveOrZero, doc("weight of the entropy bonus")] = 0.0
    mini_batches: Annotated[Count, doc("optimizer updates that a step's groups are divided into")] = 1
    epochs: Annotated[Count, doc("passes over a step's samples")] = 1
    importance: Annotated[
        Literal["none", "token", "sequence"] | None,
        doc("truncated importance sampling against the generator; by default `token` if it runs ahead"),
    ] = None
    importance_cap: Annotated[Positive, doc("the largest importance weight")] = 2.0
    importance_floor: Annotated[
        Fraction | None, doc("if set, a weight below this or above the cap becomes 0 instead")
    ] = None
    filter_by: Annotated[
        Text | None, doc("dynamic sampling: replace groups that are all equal in `reward`, `score` or this named part")
    ] = None
    filter_rounds: Annotated[Count, doc("most rounds of dynamic sampling in a step")] = 10
    filter_prompts: Annotated[Count | None, doc("prompts in each such round; by default `rollout.prompts`")] = None
    mask_truncated: Annotated[bool, doc("leave a response that was cut off at its length limit out of the loss")] = (
        False
    )
    overlong_buffer: Annotated[CountOrZero, doc("penalise a response for reaching into its last so many tokens")] = 0
    overlong_penalty: Annotated[PositiveOrZero, doc("that penalty, at `rollout.max_new_tokens`")] = 1.0

    @property
    def chosen_aggregation(self) -> Aggregation:
        if self.aggregation:
            return self.aggregation
        if self.loss == "gspo":
            return "seq-mean-token-mean"
        return "seq-mean-token-sum-norm" if self.advantage == "dr_grpo" else "token-mean"

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef or self.kl_reward)

    @property
    def needs_flat_samples(self) -> bool:
        """Whether a sample with no advantage can have a gradient."""
        return bool(self.kl_coef or self.entropy_coef or self.loss not in LOSSES)
