"""Set a run up, run its loop, and leave nothing behind."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from shardwise import device
from shardwise.checkpoint.safetensors import open_weights
from shardwise.model.files import copy_companions
from shardwise.run import fingerprints, loop
from shardwise.run.checkpoints import Checkpoints, on_disk
from shardwise.run.config import Config
from shardwise.run.folder import CHECKPOINTS, METRICS, MODEL, RunFolder
from shardwise.run.inputs import Inputs
from shardwise.run.journal import Journal
from shardwise.run.launch.local import LocalProcess
from shardwise.run.launch.placement import place
from shardwise.run.launch.workers import Workers
from shardwise.run.phases import Run
from shardwise.run.preemption import PreemptedError, Preemption
from shardwise.run.progress import Display
from shardwise.run.report import write_report
from shardwise.run.roles import Generator, Scorer, Trainer

log = logging.getLogger(__name__)


def dry_run(config: Config, inputs: Inputs) -> Iterator[dict[str, Any]]:
    with closing(Workers(LocalProcess, config.launch.timeout, lambda: None)) as workers:
        Scorer(workers, config).wait_until_started()
    return ({"prompt": inputs.renderer.text(example), "answer": example.answer} for example in inputs.train)


def drive(config: Config, inputs: Inputs, preemption: Preemption) -> dict[str, Any]:
    """Train, and return a summary."""
    open_weights(inputs.model_folder)
    placement = place(config.trainer.ranks, config.generator.replicas, device.count(), config.launch.colocate)
    with ExitStack() as stack:
        workers = stack.enter_context(closing(Workers(LocalProcess, config.launch.timeout, preemption.check)))
        scorer = Scorer(workers, config)
        scorer.wait_until_started()

        folder = RunFolder(Path(config.run.dir))
        stack.callback(folder.lock.release)
        stack.callback(workers.close)  # before the lock goes, so that no rank is still writing
        checkpoints = Checkpoints(folder.path / CHECKPOINTS, config.checkpoint, config.run.steps)
        pinned = fingerprints.of_inputs(inputs.model_folder, config.data)
        resuming = bool(on_disk(checkpoints.folder))
        folder.record_origin(config, pinned, resuming=resuming)
        if not resuming or not (folder.path / MODEL).exists():
            copy_companions(inputs.model_folder, folder.path / MODEL)

        display = Display(config.run.steps)
        stack.enter_context(display.live())
        journal = Journal(folder, display, workers.take_peak)
        trainer = Trainer(workers, config, inputs, placement.trainer)
        generator = Generator(workers, config, inputs, placement.generator)
        run = Run(config, inputs, journal, checkpoints, preemption, workers, trainer, generator, scorer)
        try:
            loop.train(run)
        except PreemptedError as error:
            if run.finished:
                run.save()
                write_report(folder)
            saved = f"step {run.saved} is saved" if run.saved else "no step had finished"
            raise PreemptedError(f"{error}; {saved}. Run the same command to go on") from None
        run.save()
        write_report(folder)
        return _summary(run)


def _summary(run: Run) -> dict[str, Any]:
    lines, validated = run.journal.folder.lines(METRICS), run.journal.validated
    summary = {"run": run.config.run.dir, "checkpoint": run.checkpoints.path(run.saved), "steps": run.finished}
    if lines:
        summary["reward"] = f"{lines[0]['reward/mean']:.3f} -> {lines[-1]['reward/mean']:.3f}"
    if validated:
        summary["validation reward"] = f"{validated[min(validated)]:.3f} -> {validated[max(validated)]:.3f}"
    return summary
