"""Set a run up, run its loop, start it again if the trainer is lost, and leave nothing behind."""

import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from shardwise.base import plugins
from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.journal.checkpoints import CHECKPOINTS, Checkpoints
from shardwise.journal.folder import KEPT_ORIGINAL, METRICS, MODEL, RunFolder, naming_failures, refuse_foreign
from shardwise.journal.journal import Journal
from shardwise.rl.algorithms.advantages import ESTIMATORS, Estimator
from shardwise.rl.algorithms.settings import LOSSES
from shardwise.rl.rewards.scorer import Scorer
from shardwise.rl.workers.preemption import PreemptedError, Preemption
from shardwise.rl.workers.workers import WorkerLostError, Workers
from shardwise.run import loop, origin
from shardwise.run.inputs import Inputs
from shardwise.run.launching import open_backend
from shardwise.run.origin import Provenance
from shardwise.run.phases import Run
from shardwise.run.preflight import examine_model
from shardwise.run.team import Team
from shardwise.weights.checkpoint import original
from shardwise.weights.checkpoint.assets import copy_assets
from shardwise.weights.checkpoint.original import Original

_RENDERED_AT_ONCE = 256

log = logging.getLogger(__name__)


def dry_run(config: Config, inputs: Inputs) -> Iterator[dict[str, Any]]:
    refuse_foreign(Path(config.run.dir))
    if examine_model(inputs) and origin.is_resuming(config):
        origin.of_start(inputs)
    _load_algorithm(config)
    Scorer(config.reward, config.scoring, config.launch.timeout, inputs.columns).close()
    for start in range(0, len(inputs.train), _RENDERED_AT_ONCE):
        examples = inputs.train[start : start + _RENDERED_AT_ONCE]
        if config.data.overlong.startswith("truncate"):
            texts = [prompt.text for prompt in inputs.prompts(examples, inputs.sampling)]
        else:
            texts = list(map(inputs.renderer.text, examples))
        yield from ({"prompt": text, "answer": each.answer} for text, each in zip(texts, examples, strict=True))


def drive(config: Config, inputs: Inputs, preemption: Preemption) -> dict[str, Any]:
    """Train, and return a summary."""
    found = examine_model(inputs)
    assert found
    estimator = _load_algorithm(config)
    with ExitStack() as stack:
        scorer = stack.enter_context(
            closing(Scorer(config.reward, config.scoring, config.launch.timeout, inputs.columns))
        )
        backend = stack.enter_context(open_backend(config))
        folder = RunFolder(Path(config.run.dir))
        stack.callback(folder.lock.release)
        provenance = _begin(folder, inputs, found)
        journal = stack.enter_context(Journal(folder, config, inputs.steps).open())
        for restarts in itertools.count():
            workers = Workers(backend.launcher, config.launch.timeout, config.launch.silence, preemption.check)
            try:
                with closing(workers), closing(Team(config, inputs, workers, backend, scorer, journal.timed)) as team:
                    journal.take_peak = workers.take_peak
                    checkpoints = Checkpoints(folder.path / CHECKPOINTS, config.checkpoint, inputs.steps)
                    return _train(Run(config, inputs, estimator, journal, checkpoints, preemption, team, provenance))
            except WorkerLostError as error:
                if restarts == config.launch.restarts:
                    raise RunError(f"{error}\nlaunch.restarts allows no more restarts") from None
                log.warning(
                    "%s; restarting from the last checkpoint (%d of %d)",
                    error.summary,
                    restarts + 1,
                    config.launch.restarts,
                )
    raise AssertionError


def _load_algorithm(config: Config) -> Estimator:
    if config.algorithm.loss not in LOSSES:
        plugins.load("algorithm.loss", config.algorithm.loss)
    return ESTIMATORS.get(config.algorithm.advantage) or plugins.load("algorithm.advantage", config.algorithm.advantage)


def _begin(folder: RunFolder, inputs: Inputs, found: Original) -> Provenance:
    """Record what the run is made from, and keep what an export will need of the model's folder."""
    record = origin.of_start(inputs)
    record.write(folder)
    if not (origin.is_resuming(inputs.config) and (folder.path / KEPT_ORIGINAL).exists()):
        shutil.rmtree(folder.path / MODEL, ignore_errors=True)  # another model's template must not stay behind
        with naming_failures("write", folder.path / MODEL):
            copy_assets(inputs.model_folder, folder.path / MODEL)
            original.keep(found, folder.path / KEPT_ORIGINAL, parse_budget(inputs.config.sync.budget))
    return record.provenance()


def _train(run: Run) -> dict[str, Any]:
    try:
        loop.train(run)
    except PreemptedError as error:
        run.team.close()  # the generator may be in the middle of a long batch
        if run.finished:
            run.save()
        saved = f"step {run.saved} is saved" if run.saved else "no step had finished"
        raise PreemptedError(f"{error}; {saved}. Run the same command to go on") from None
    run.save()
    lines, validated = run.journal.folder.lines(METRICS), run.journal.validated
    summary = {"run": run.config.run.dir, "checkpoint": str(run.checkpoints.path(run.saved)), "steps": run.finished}
    if lines:
        summary["reward"] = f"{lines[0]['reward/mean']:.3f} -> {lines[-1]['reward/mean']:.3f}"
    if validated:
        summary["validation reward"] = f"{validated[min(validated)]:.3f} -> {validated[max(validated)]:.3f}"
    return summary
