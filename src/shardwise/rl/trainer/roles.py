"""The models that the trainer's ranks can hold, by name, and the settings that each is built with."""

from msgspec.structs import replace

from shardwise.errors import InputError
from shardwise.rl.algorithms.distribution import MODELS_OWN
from shardwise.rl.algorithms.settings import VALUE
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.trainer.messages import Companion, TrainerSetup
from shardwise.rl.trainer.settings import Tier, TrainerSettings

POLICY, REFERENCE, CRITIC, TEACHER, REWARD = "policy", "reference", "critic", "teacher", "reward"
TRAINED = (POLICY, CRITIC)
_CLASSIFIER = f"{REWARD}:"  # before its folder, as a run may have several


def classifier_name(folder: str) -> str:
    return _CLASSIFIER + folder


def role_of(model: str) -> str:
    return REWARD if model.startswith(_CLASSIFIER) else model


def resolve(setup: TrainerSetup, model: str) -> str:
    """The back end that a caller's `model` means. Raises if there is none."""
    if model not in (POLICY, REFERENCE, CRITIC, TEACHER, REWARD):
        raise InputError(f"model must be {POLICY}, {REFERENCE}, {CRITIC}, {TEACHER} or {REWARD}, not {model!r}")
    if model == TEACHER and not setup.teacher:
        raise InputError("there is no teacher: set teacher.path")
    if model != REWARD:
        return model
    if not setup.reward_model:
        raise InputError("there is no one reward model: set reward=model:PATH")
    return classifier_name(setup.reward_model)


def check_trained(setup: TrainerSetup, model: str, loss: str | None = None) -> None:
    """Raise unless the model can be trained, and with this loss."""
    if resolve(setup, model) not in TRAINED:
        raise InputError(f"the {model} is frozen: only the {POLICY} and the {CRITIC} are trained")
    if loss is not None and (model == CRITIC) != (loss == VALUE):
        raise InputError(f'loss="{VALUE}" and model="{CRITIC}" go together, and this is {loss!r} for the {model}')


def setup_for(setup: TrainerSetup, model: str) -> TrainerSetup:
    """The policy's setup, changed so that it describes this model instead."""
    offload = setup.trainer.offload
    if model == POLICY:
        return setup
    if model == REFERENCE:  # under the policy's experts it would no longer be the model that the run began with
        return replace(setup, routing=None)
    if model == CRITIC:
        critic = setup.critic or Companion(setup.model.path, setup.trainer)
        return replace(_describing(setup, critic, "none"), distribution=MODELS_OWN)  # a value follows no nucleus
    if model == TEACHER:
        assert setup.teacher
        return _describing(setup, setup.teacher, offload.teacher)
    classifier = Companion(model.removeprefix(_CLASSIFIER), plain_layout(setup.trainer))
    return replace(_describing(setup, classifier, offload.reward_model), distribution=MODELS_OWN)


def plain_layout(trainer: TrainerSettings) -> TrainerSettings:
    """FSDP2 alone, on the same ranks. It suits any model, while the other ways to split one depend on its shape."""
    return replace(trainer, backend="fsdp", tp=1, cp=1, ep=1, pp=1)


def _describing(setup: TrainerSetup, model: Companion, tier_if_frozen: Tier) -> TrainerSetup:
    """A frozen model rests where its own setup says that the reference does."""
    context = setup.model.context if model.folder == setup.model.path else None
    offload = replace(model.layout.offload, reference=tier_if_frozen)
    return replace(
        setup,
        model=replace(setup.model, path=model.folder, context=context),
        trainer=replace(model.layout, offload=offload, replay_routing=False),
        lora=LoraSettings(),
        routing=None,
    )
