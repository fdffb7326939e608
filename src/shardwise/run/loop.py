"""The training loop."""

from shardwise.run.experience import with_advantages
from shardwise.run.phases import Run


def train(run: Run) -> None:
    done = run.restore()  # 0 in a new folder
    run.sync(version=done)  # a fresh start and a resume take the same path
    run.validate_if_due(done)
    for step in range(done + 1, run.steps + 1):
        with run.step(step):
            with run.phase("generate"):
                groups = run.sample(step, version=step - 1)
            with run.phase("score"):
                groups = run.score(groups)
            run.record(step, groups)
            with run.uninterrupted():  # once the weights start to change, the step is finished
                with run.phase("train"):
                    run.update(step, with_advantages(groups))
                with run.phase("sync"):
                    run.sync(version=step)
            run.validate_if_due(step)
        run.save_if_due(step)  # after the step's metrics, so that no checkpoint is ahead of them
