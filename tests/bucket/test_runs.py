"""A training run whose weights travel through a bucket."""

import os
from functools import partial

import torch

import shardwise


def use(environment):
    os.environ.update(environment)


def test_a_run_that_generates_ahead_leaves_weights_that_anyone_can_read(runs, bucket):
    settings = [f"sync.url={bucket.url}", "sync.delta=true", "trainer.ranks=2", "rollout.ahead=1"]
    outcome = runs.attempt("run", *settings, prepare=partial(use, bucket.environment))
    assert outcome.code == 0, outcome.err
    saved = {name: each for name, each in runs.tensors("run").items() if name.startswith("model.")}
    pulled = {name: torch.zeros_like(each) for name, each in saved.items()}
    with shardwise.Subscriber(pulled, bucket.url) as subscriber:
        assert subscriber.pull(timeout=0).version == 3
    assert saved and all(torch.equal(pulled[name], saved[name]) for name in saved)
