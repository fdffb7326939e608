"""Find the teacher's and the critic's files, and hold them against the policy before any weights are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.config.sources import sources_of
from shardwise.errors import InputError
from shardwise.rl.model import audit, files, value_head
from shardwise.rl.model.build import on_meta
from shardwise.rl.rewards.settings import MODEL_PREFIX
from shardwise.rl.trainer.fsdp.division import Division
from shardwise.rl.trainer.messages import Companion
from shardwise.rl.trainer.roles import CRITIC, TEACHER, plain_layout
from shardwise.rl.trainer.settings import TrainerSettings

if TYPE_CHECKING:
    from shardwise.run.inputs import Inputs


def locate(config: Config, *, weights: bool) -> dict[str, Path]:
    """By role, the folder of each that has a path of its own. A model on the hub is downloaded."""
    folders = {}
    for role, path in ((TEACHER, config.teacher.path), (CRITIC, config.critic.path)):
        if path:
            with _blaming(role):
                folders[role] = files.locate(path, weights=weights)
    return folders


def reward_model(config: Config) -> str | None:
    """The folder of the classifier that `reward` names, if it names just one."""
    folders = reward_folders(config, weights=True)
    return str(folders[0]) if len(folders) == 1 else None


def reward_folders(config: Config, *, weights: bool) -> list[Path]:
    """The folder of each classifier that the run's rewards name, or those of a source."""
    names = dict.fromkeys(name for source in sources_of(config).values() for name in source.config.rewards)
    paths = [name.removeprefix(MODEL_PREFIX) for name in names if name.startswith(MODEL_PREFIX)]
    return [files.locate(path, weights=weights) for path in paths]


def laid_out(folder: Path, trainer: TrainerSettings) -> Companion:
    """The model with its layout. It is built only if the policy is split in a way that it might not allow."""
    if max(trainer.tp, trainer.cp, trainer.ep) == 1:
        return Companion(str(folder), plain_layout(trainer))
    return Companion(str(folder), widest_layout(on_meta(folder, torch.bfloat16), trainer))


def widest_layout(model: Any, trainer: TrainerSettings) -> TrainerSettings:
    """FSDP2, and those of the policy's ways of splitting that the model's own shape allows."""
    layout = plain_layout(trainer)
    for name in ("tp", "cp", "ep"):
        if (count := getattr(trainer, name)) > 1:
            with suppress(InputError):
                Division(model, wider := replace(layout, **{name: count}))
                layout = wider
    return layout


def check_companions(inputs: "Inputs") -> None:
    """Raise unless each can read all that the policy samples. No weights are downloaded until that is known."""
    config = inputs.config
    for role, folder in locate(config, weights=False).items():
        with _blaming(role):
            audit.refuse_other_models(folder)
            facts = files.read_facts(folder)
        _check_tokenizer(role, facts, inputs.facts)
        _check_reach(role, facts, inputs)
    if config.run.dry:
        return
    for role, folder in locate(config, weights=True).items():
        with _blaming(role):
            model = on_meta(folder, torch.bfloat16)
            if role == CRITIC:
                value_head.remove_logits(model)
            audit.open_original(folder, model)


def _check_tokenizer(role: str, theirs: files.ModelFacts, ours: files.ModelFacts) -> None:
    """It is given the policy's ids, so each must stand for the same token. Further ids or spare rows do no harm."""
    own_tokens, their_tokens = _tokens_by_id(ours.tokenizer), _tokens_by_id(theirs.tokenizer)
    differing = [id_ for id_, token in own_tokens.items() if id_ < ours.vocabulary and their_tokens.get(id_) != token]
    if differing:
        first = min(differing)
        found = repr(their_tokens[first]) if first in their_tokens else "nothing"
        raise InputError(
            f"{role}.path: the {role} has another tokenizer than the model. They differ in {len(differing)} ids: "
            f"{first} is {own_tokens[first]!r} to the model, and {found} to the {role}"
        )
    if theirs.vocabulary < ours.vocabulary:
        raise InputError(f"{role}.path: the {role} has {theirs.vocabulary} ids, and the model has {ours.vocabulary}")


def _check_reach(role: str, facts: files.ModelFacts, inputs: "Inputs") -> None:
    if facts.context and inputs.longest > facts.context and inputs.purpose != "own loop":
        raise InputError(
            f"{role}.path: the {role}'s context is {facts.context} tokens, and a sample may have {inputs.longest}; "
            f"set trainer.micro_batch_tokens to at most {facts.context}, which limits them"
        )
    with_images = next((each for each in (*inputs.train, *inputs.val) if each.images), None)
    if with_images and not facts.vision:
        raise InputError(f"{with_images.where}: it has an image, and the model of {role}.path takes none")


def _tokens_by_id(tokenizer: Any) -> dict[int, str]:
    return {id_: token for token, id_ in tokenizer.get_vocab().items()}


@contextmanager
def _blaming(role: str) -> Iterator[None]:
    """What reads a model's files names the policy's key in its errors."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{role}.path: {str(error).removeprefix('model.path: ')}") from None
