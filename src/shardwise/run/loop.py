"""The training loop."""

from shardwise.run.phases import Run


def train(run: Run) -> None:
    done = run.restore()  # 0 in a new folder
    run.sync(version=done)  # a fresh start and a resume take the same path
    run.validate_if_due(done)
    for step in range(done + 1, run.steps + 1):
        with run.step(step):
            with run.phase("generate"):
                batch = run.sample(step)  # each group is scored as it ends
            run.record(step, batch)
            samples = run.with_advantages(batch)
            with run.uninterrupted():  # once the weights start to change, the step is finished
                with run.phase("train"):
                    run.update(step, batch, samples)
                with run.phase("sync"):
                    run.sync(version=step)
            run.validate_if_due(step)
        run.save_if_due(step)  # after the step's metrics, so that no checkpoint is ahead of them
