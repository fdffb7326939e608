"""Set a run up, run its loop, start it again if the trainer is lost, and leave nothing behind."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from shardwise import plugins
from shardwise.checkpoint.safetensors import open_weights
from shardwise.errors import RunError
from shardwise.model.files import copy_companions
from shardwise.rl.advantages import ESTIMATORS, Estimator
from shardwise.rl.settings import LOSSES
from shardwise.run import fingerprints, loop
from shardwise.run.checkpoints import Checkpoints, on_disk
from shardwise.run.config import Config
from shardwise.run.folder import CHECKPOINTS, METRICS, MODEL, RunFolder
from shardwise.run.inputs import Inputs
from shardwise.run.journal import Journal
from shardwise.run.launch.backends import open_backend
from shardwise.run.launch.workers import WorkerLostError, Workers
from shardwise.run.phases import Run
from shardwise.run.preemption import PreemptedError, Preemption
from shardwise.run.roles.scorer import Scorer
from shardwise.run.team import Team

_RENDERED_AT_ONCE = 256

log = logging.getLogger(__name__)


def dry_run(config: Config, inputs: Inputs) -> Iterator[dict[str, Any]]:
    _load_algorithm(config)
    Scorer(config).close()
    for start in range(0, len(inputs.train), _RENDERED_AT_ONCE):
        examples = inputs.train[start : start + _RENDERED_AT_ONCE]
        if config.data.overlong.startswith("truncate"):
            texts = [prompt.text for prompt in inputs.prompts(examples, inputs.sampling)]
        else:
            texts = list(map(inputs.renderer.text, examples))
        yield from ({"prompt": text, "answer": each.answer} for text, each in zip(texts, examples, strict=True))


def drive(config: Config, inputs: Inputs, preemption: Preemption) -> dict[str, Any]:
    """Train, and return a summary."""
    open_weights(inputs.model_folder)
    estimator = _load_algorithm(config)
    with ExitStack() as stack:
        scorer = stack.enter_context(closing(Scorer(config)))
        backend = stack.enter_context(open_backend(config))
        folder = RunFolder(Path(config.run.dir))
        stack.callback(folder.lock.release)
        _begin(folder, config, inputs)
        journal = stack.enter_context(Journal(folder, config, inputs.steps).open())
        for restarts in itertools.count():
            workers = Workers(backend.launcher, config.launch.timeout, config.launch.silence, preemption.check)
            try:
                with closing(workers), closing(Team(config, inputs, workers, backend, scorer, journal.timed)) as team:
                    journal.take_peak = workers.take_peak
                    checkpoints = Checkpoints(folder.path / CHECKPOINTS, config.checkpoint, inputs.steps)
                    return _train(Run(config, inputs, estimator, journal, checkpoints, preemption, team))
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


def _begin(folder: RunFolder, config: Config, inputs: Inputs) -> None:
    resuming = bool(on_disk(folder.path / CHECKPOINTS))
    folder.record_origin(config, fingerprints.of_inputs(inputs), resuming=resuming)
    if not resuming or not (folder.path / MODEL).exists():
        copy_companions(inputs.model_folder, folder.path / MODEL)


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
