"""Set a run up, run its loop, start it again if the trainer is lost, and leave nothing behind."""

import logging
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.base import plugins, portable
from shardwise.config import schema
from shardwise.config.sections import Config
from shardwise.errors import RunError
from shardwise.journal.folder import METRICS, VALIDATION, refuse_foreign
from shardwise.journal.journal import Journal
from shardwise.journal.trackers import Trackers
from shardwise.rl.algorithms.advantages import ESTIMATORS, Estimator
from shardwise.rl.algorithms.objective import is_built_in
from shardwise.rl.data.stream import RetiredError
from shardwise.rl.workers.preemption import PreemptedError, Preemption
from shardwise.rl.workers.workers import WorkerLostError
from shardwise.run import loop, origin, sft
from shardwise.run.callback import Callback, CallbackEndedRunError, show
from shardwise.run.inputs import Inputs
from shardwise.run.phases import Run
from shardwise.run.preflight import examine_model
from shardwise.run.progress import check_rows_are_left
from shardwise.run.session import BaseSession
from shardwise.run.summary import Summary
from shardwise.run.team import Hooks, Team
from shardwise.run.user_code import open_user_code
from shardwise.run.workplace import Workplace, open_workplace

_RENDERED_AT_ONCE = 256

log = logging.getLogger(__name__)


def dry_run(config: Config, inputs: Inputs) -> Iterator[dict[str, Any]]:
    """Make every check that needs no weights, and then give each training row as the model would see it."""
    refuse_foreign(Path(config.run.dir))
    if examine_model(inputs) and origin.is_resuming(config):
        origin.of_start(inputs)
    _load_algorithm(config)
    with open_user_code(config, inputs) if inputs.samples else nullcontext() as user_code:
        opening = user_code.opening if user_code else lambda example: example
    for start in range(0, len(inputs.train), _RENDERED_AT_ONCE):
        examples = list(map(opening, inputs.train[start : start + _RENDERED_AT_ONCE]))
        texts = inputs.texts(examples) if inputs.samples else sft.texts(inputs, examples)
        for example, text in zip(examples, texts, strict=True):
            source = {"source": example.source_key} if example.source_key else {}
            yield {"prompt": text, "answer": example.answer, **source}


def drive(config: Config, inputs: Inputs, preemption: Preemption, callback: Callback | None) -> Summary:
    """Train, and return a summary."""
    estimator = _load_algorithm(config)
    with open_workplace(config, inputs) as workplace:
        check_rows_are_left(inputs, workplace.checkpoints)
        trackers = Trackers(workplace.folder, config.run, schema.nest(schema.flatten(config)))
        with Journal(workplace.folder, trackers, inputs.steps).open() as journal:
            journal.after_line = partial(show, callback) if callback else None
            restarts, most = 0, config.launch.restarts
            while True:
                try:
                    return _train(workplace, estimator, journal, preemption)
                except WorkerLostError as error:
                    restarts += 1
                    if restarts > most:
                        raise RunError(f"{error}\nlaunch.restarts allows no more restarts") from None
                    log.warning("%s; restarting from the last checkpoint (%d of %d)", error.summary, restarts, most)


def _load_algorithm(config: Config) -> Estimator:
    """The advantage's function. A loss of the user's own is only tried, as the trainer loads it itself."""
    if not is_built_in(config.algorithm.loss):
        loss = plugins.load("algorithm.loss", config.algorithm.loss)
        if config.algorithm.loss in plugins.passed_from_python:
            portable.describe("loss", loss)
    return ESTIMATORS.get(config.algorithm.advantage) or plugins.load("algorithm.advantage", config.algorithm.advantage)


def _train(workplace: Workplace, estimator: Estimator, journal: Journal, preemption: Preemption) -> Summary:
    """One session, from the newest checkpoint to the last step."""
    with closing(Team(workplace, Hooks(preemption.check, journal.timed, lockstep=True))) as team:
        session = BaseSession(workplace, team)
        journal.take_peak = team.workers.take_peak
        run = Run(workplace, session, estimator, journal, preemption)
        try:
            _loop_until_ended(run)
        except PreemptedError as error:
            team.stop_sampling()  # the generator may be in the middle of a long batch
            if run.finished:
                run.save()
            saved = f"step {session.step} is saved" if session.step else "no step had finished"
            raise PreemptedError(f"{error}; {saved}. Run the same command to go on") from None
        except RetiredError as error:
            team.stop_sampling()
            run.save()
            raise RetiredError(f"step {run.finished} is saved, and {error}") from None
        team.stop_sampling()
        run.save()
    return _summary(workplace, run.finished)


def _loop_until_ended(run: Run) -> None:
    """A step at which a callback ends the run becomes its last. If the callback failed, that step is still saved."""
    try:
        loop.train(run)
    except CallbackEndedRunError as ending:
        if ending.failure:
            run.save()
            ending.failure.add_note(f"shardwise.train's callback raised this. Step {run.finished} is saved.")
            raise ending.failure from ending.failure.__cause__
        run.steps = run.finished
        run.validate_if_due(run.finished)


def _summary(workplace: Workplace, steps: int) -> Summary:
    inputs, folder = workplace.inputs, workplace.folder
    return Summary(
        workplace.config.run.dir,
        workplace.checkpoints.path(steps),
        steps,
        folder.lines(METRICS),
        folder.lines(VALIDATION),
        stopped=steps < inputs.steps,
    )
