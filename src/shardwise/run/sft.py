"""Supervised fine-tuning on the trainer's three verbs: check the rows, train on some, and validate."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from shardwise.errors import InputError
from shardwise.rl.algorithms.settings import SFT, AlgorithmSettings
from shardwise.rl.data.examples import Example
from shardwise.rl.data.lengths import Limit
from shardwise.rl.data.supervised import Supervision, truncated
from shardwise.rl.records.datum import Datum
from shardwise.run.inputs import Inputs
from shardwise.run.update import UpdateResult, Verbs

_CONTINUE = "continue_final_message"
_NO_LIMIT = Limit(1 << 40, "")
_SLACK = 8  # tokens that a tokenizer may add to those of a text's bytes
_VALIDATED_AT_ONCE = 1024  # rows
_WORTH_A_NOTICE = 20_000

log = logging.getLogger(__name__)


class _Rows:
    """Makes datums of the training or the validation rows, within their limit."""

    def __init__(self, inputs: Inputs, *, trained: bool) -> None:
        config = inputs.config
        self.supervision = Supervision(inputs.renderer, inputs.facts.tokenizer, inputs.facts.eos_ids)
        self._settings, self._vision = config.data, inputs.facts.vision
        limits = {
            "the model's context": inputs.facts.context,
            "data.max_prompt_tokens": config.data.max_prompt_tokens,
            "trainer.micro_batch_tokens": config.trainer.micro_batch_tokens if trained else None,
        }
        self._limit = min((Limit(tokens, name) for name, tokens in limits.items() if tokens), default=_NO_LIMIT)

    def data(self, examples: Sequence[Example]) -> list[Datum]:
        """Of rows that `usable` has kept."""
        data = [datum for example in examples for datum in self.supervision.data(example)]
        if self._settings.overlong.startswith("truncate"):
            return [truncated(datum, self._limit.tokens, self._settings.overlong) for datum in data]
        return data

    def usable(self, examples: list[Example]) -> list[Example]:
        """Raise for a bad row, and apply `data.overlong` to those that are too long."""
        overlong, (limit, reason) = self._settings.overlong, self._limit
        long = {at: length for at, example in enumerate(examples) if (length := self._length(example)) > limit}
        if not long:
            return examples
        refused = [at for at in long if overlong == "refuse" or (overlong != "drop" and examples[at].images)]
        if refused:
            first = examples[refused[0]]
            remedy = "drop such rows, as images cannot be truncated" if first.images else "drop or truncate such rows"
            raise InputError(
                f"{first.where}: a row of {long[refused[0]]} tokens is longer than the {limit} that {reason} allows "
                f"({len(refused)} in all); data.overlong can {remedy}"
            )
        dropped = {at for at in long if overlong == "drop" or not _count_trained(self.data([examples[at]]))}
        summary = f"{len(long)} of {len(examples)} rows are longer than the {limit} tokens that {reason} allows"
        if len(dropped) == len(examples):
            raise InputError(f"{examples[0].where}: {summary}, and data.overlong={overlong} leaves nothing to train on")
        done = "dropped" if overlong == "drop" else "truncated"
        log.warning("%s and are %s, the first at %s", summary, done, examples[min(long)].where)
        if dropped and overlong != "drop":
            log.warning("%d of them are dropped, as nothing of a reply is left", len(dropped))
        return [example for at, example in enumerate(examples) if at not in dropped]

    def _length(self, example: Example) -> int:
        """The tokens of its longest datum; or an upper bound, if that is within the limit."""
        if example.variables.get(_CONTINUE, self._settings.template_options.get(_CONTINUE)):
            raise InputError(f"{example.where}: SFT trains on whole replies, so it takes no {_CONTINUE}")
        texts = [turn.whole for turn in self.supervision.turns(example)]
        bound = max(len(text.encode()) for text in texts) + _SLACK
        if bound <= self._limit.tokens and not self._vision:  # a processor can refuse a text
            return bound
        return max(map(len, self.supervision.data(example)))


def check_rows(inputs: Inputs) -> Inputs:
    """Raise for the first row that cannot be trained on. Returns the inputs without the rows that are dropped."""
    _warn_of_unused_keys(inputs.config.algorithm)
    if (count := len(inputs.train) + len(inputs.val)) > _WORTH_A_NOTICE:
        log.info("checking %d rows", count)
    train = _Rows(inputs, trained=True).usable(inputs.train)
    val = _Rows(inputs, trained=False).usable(inputs.val)
    return dataclasses.replace(inputs, train=train, val=val)


def texts(inputs: Inputs, examples: Sequence[Example]) -> list[str]:
    """Each row as the model sees it, through its last reply."""
    supervision = _Rows(inputs, trained=True).supervision
    return [supervision.turns(example)[-1].whole for example in examples]


def train_step(verbs: Verbs, inputs: Inputs, examples: Sequence[Example], lr: float) -> UpdateResult:
    """One update on the mean cross-entropy of the rows' replies."""
    data = _Rows(inputs, trained=True).data(examples)
    tokens = _count_trained(data)
    for datum in data:
        datum["weights"] = datum.weights / tokens
    metrics = verbs.forward_backward(data, SFT).metrics
    step = verbs.optim_step(lr)
    return UpdateResult(metrics | {"grad_norm": step.grad_norm}, int(step.skipped))


def validation_figures(verbs: Verbs, inputs: Inputs) -> dict[str, float]:
    """The mean cross-entropy of the replies of `data.val`."""
    rows, total, tokens = _Rows(inputs, trained=False), 0.0, 0
    for start in range(0, len(inputs.val), _VALIDATED_AT_ONCE):
        data = rows.data(inputs.val[start : start + _VALIDATED_AT_ONCE])
        total -= sum(float(logprobs.sum(dtype=np.float64)) for logprobs in verbs.forward(data))
        tokens += _count_trained(data)
    return {"loss": total / tokens}


def _count_trained(data: Sequence[Datum]) -> int:
    return sum(int(np.count_nonzero(datum.weights)) for datum in data)


def _warn_of_unused_keys(algorithm: AlgorithmSettings) -> None:
    for key in ("kl_coef", "kl_reward", "entropy_coef", "mini_batches", "epochs"):
        if getattr(algorithm, key) != getattr(AlgorithmSettings(), key):
            log.warning("algorithm.%s has no effect with algorithm.loss=sft; see sft.rows and run.epochs", key)
