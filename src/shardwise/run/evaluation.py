"""Validate a model, a run or a checkpoint, with a generator that reads its weights from files and no trainer."""

import logging
import re
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.config import checks
from shardwise.config.sections import CheckpointSettings, Config
from shardwise.errors import InputError, ShardwiseError, listed
from shardwise.journal.folder import Line
from shardwise.rl.model import files
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.rewards.tray import Tokenised
from shardwise.rl.trainer.roles import plain_layout
from shardwise.rl.trainer.settings import CriticSettings, TeacherSettings
from shardwise.rl.workers.preemption import Preemption
from shardwise.rl.workers.workers import Workers
from shardwise.run import base_model, origin
from shardwise.run.export import export_as_model
from shardwise.run.figures import validation_figures
from shardwise.run.generator_setup import start_generator
from shardwise.run.groups import Group
from shardwise.run.inputs import Inputs, read_inputs
from shardwise.run.launching import open_site
from shardwise.run.preflight import examine_model
from shardwise.run.sampler import Sampler
from shardwise.run.team import classify_on
from shardwise.run.trainer_setup import start_trainer
from shardwise.run.user_code import open_user_code
from shardwise.weights.checkpoint.export import Saved, weights_of
from shardwise.weights.checkpoint.places import Place

_MOST_TRIES = 3  # at the newest checkpoint of a run that goes on

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    line: Line  # as in validation.jsonl
    groups: list[Group]


class _Subject(NamedTuple):
    """What is evaluated."""

    config: Config  # whose `model.path` is a model, and neither a run nor a checkpoint
    step: int = 0
    adapter: Path | None = None


def evaluate(config: Config, trained: Path | None) -> Evaluation:
    """Sample and score `data.val`. Nothing is written but a temporary folder.

    Args:
        trained: a run, or one of its checkpoints, in place of `model.path`. The config must be that run's.
    """
    config = replace(config, checkpoint=CheckpointSettings())
    preemption = Preemption()
    with tempfile.TemporaryDirectory(prefix="shardwise-eval-") as scratch, preemption.listening(True):
        subject = _of_run(config, trained, Path(scratch)) if trained else _of_model(config, Path(scratch))
        inputs = read_inputs(subject.config, "eval")
        groups = _sample(subject, inputs, preemption, Path(scratch))
    figures = validation_figures(groups, inputs)
    return Evaluation({"step": subject.step, **{f"val/{name}": value for name, value in figures.items()}}, groups)


def _of_model(config: Config, scratch: Path) -> _Subject:
    """Adapters that have not been trained change nothing, so it gets none."""
    config = replace(config, lora=LoraSettings())
    checks.check_surroundings(config)
    config = origin.with_model_in(config, scratch)
    return _Subject(config, _step_of(base_model.made_from(Path(config.model.path))))


def _of_run(config: Config, trained: Path, scratch: Path) -> _Subject:
    """A run that still goes on may remove a checkpoint while it is read, and then has a newer one."""
    recorded = origin.read(Path(config.run.dir))
    assert recorded
    if recorded.template is not None and config.data.template == recorded.config["data.template"]:
        (scratch / "template.jinja").write_text(recorded.template, encoding="utf-8")  # the file may have changed
        config = replace(config, data=replace(config.data, template=str(scratch / "template.jinja")))
    config = replace(config, model=replace(config.model, path=str(trained), revision=None))
    checks.check_surroundings(config)

    for tries_left in reversed(range(_MOST_TRIES)):
        checkpoint = base_model.checkpoint_at(trained)
        if checkpoint is None:
            raise InputError(f"there is no checkpoint at {trained}")
        log.info("evaluating %s", checkpoint)
        try:
            return _of_checkpoint(config, recorded.provenance(), checkpoint, Path(tempfile.mkdtemp(dir=scratch)))
        except (ShardwiseError, OSError):
            if checkpoint.exists() or not tries_left:
                raise
    raise AssertionError


def _of_checkpoint(config: Config, provenance: origin.Provenance, checkpoint: Place, folder: Path) -> _Subject:
    """Adapters stay apart from their base, as in the run: merged weights would round differently."""
    saved, budget = Saved(checkpoint), parse_budget(config.sync.budget)
    if saved.lora:
        model, adapter = _base_of(provenance, Path(config.run.dir)), folder
        with weights_of(saved, saved.own_form(), "float32", budget, merge=False) as weights:
            weights.write(adapter)
    else:
        model, adapter = folder, None
        export_as_model(checkpoint, model, budget, weights=True)
    return _Subject(replace(config, model=replace(config.model, path=str(model))), _step_of(str(checkpoint)), adapter)


def _base_of(provenance: origin.Provenance, run: Path) -> Path:
    base = files.locate(provenance.model_for(run), provenance.commit)
    if changed := provenance.changes_in(base):
        raise InputError(f"the adapters were trained on {base}, in which these have changed since: {listed(changed)}")
    return base


def _step_of(checkpoint: str | None) -> int:
    """By its name; 0 for a model that is not a run's."""
    named = re.search(r"/step-(\d+)$", checkpoint or "")
    return int(named[1]) if named else 0


def _for_reward_models(config: Config, scratch: Path) -> Config:
    """Their ranks take the generator's devices, hold no other model, and offload nothing to the run's folder."""
    return replace(
        config,
        launch=replace(config.launch, colocate=True),
        rollout=replace(config.rollout, ahead=0),
        trainer=replace(plain_layout(config.trainer), replay_routing=False),
        teacher=TeacherSettings(),
        critic=CriticSettings(),
        run=replace(config.run, dir=str(scratch)),
    )


def _sample(subject: _Subject, inputs: Inputs, preemption: Preemption, scratch: Path) -> list[Group]:
    config = subject.config
    examine_model(inputs)
    with ExitStack() as stack:
        user_code = stack.enter_context(open_user_code(config, inputs))
        if user_code.has_reward_models:
            config = _for_reward_models(config, scratch)
        site = stack.enter_context(open_site(config, trains=user_code.has_reward_models))
        workers = Workers(site.launcher, config.launch.timeout, config.launch.silence, preemption.check)
        stack.enter_context(closing(workers))
        generator = start_generator(
            workers,
            config,
            inputs.model_folder,
            site.placement,
            inputs.longest,
            from_files=True,
            adapter=subject.adapter,
            version=subject.step,
        )
        stack.callback(generator.stop)

        def classify(sequences: dict[Path, list[Tokenised]]) -> dict[Path, list[float]]:
            """Is called once, when all is sampled. Ranks with no policy then take the generator's devices."""
            generator.stop()
            ranks = start_trainer(workers, config, inputs.model_folder, site.placement, inputs.sampling)
            ranks.build(policy=False)
            return classify_on(ranks, sequences)

        sampler = stack.enter_context(closing(Sampler(config, inputs, user_code, generator.submit, classify)))
        generator.wait_until_started()
        return workers.wait(sampler.validate(subject.step))
