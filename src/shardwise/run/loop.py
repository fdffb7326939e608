"""The training loop."""

from shardwise.run.phases import Run


def train(run: Run) -> None:
    done = run.restore()  # 0 in a new folder; a fresh start and a resume take the same path
    run.validate_if_due(done)
    for step in range(done + 1, run.steps + 1):
        with run.step(step):
            take_step(run, step)
            run.validate_if_due(step)
        run.save_if_due(step)  # after the step's metrics, so that no checkpoint is ahead of them


def take_step(run: Run, step: int) -> None:
    """A function of its own, so that a step's samples are freed before the next one's come."""
    update = run.course.prepare(step)  # samples, scores and records its groups; for SFT, takes its rows
    with run.uninterrupted():  # once the weights start to change, the step is finished
        with run.phase("train"):
            run.apply(step, update)
        with run.phase("sync"):
            run.sync(step)
