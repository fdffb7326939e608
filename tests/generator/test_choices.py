"""The nuclei and the experts that the built-in engine reports."""

import numpy as np
import pytest

from shardwise.rl.generator.builtin.routes import RouteRecorder
from shardwise.rl.generator.builtin.scheduler import Scheduler
from shardwise.rl.generator.messages import Siblings
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.model import routing
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request
from shardwise.rl.records.trajectory import RoutedPrompt, Span, Trajectory, add_reply
from tests.generator.test_step import decoder_for, worker_for
from tests.support import models, replay
from tests.support.choices import TOP_P, WIDE, check_choices, read_by


@pytest.mark.parametrize(
    ("architecture", "tokens_a_read"),
    [
        ("glm4_moe", 1),
        ("qwen3_next", 2),
        *(
            pytest.param(name, 2, marks=pytest.mark.all_pairs)
            for name in ("qwen3_moe", "qwen3_5_moe_text", "mixtral", "gpt_oss", "deepseek_v3")
        ),
    ],
)
def test_they_are_those_of_transformers(architecture, tokens_a_read):
    model = models.build(architecture, **WIDE)
    decoder = decoder_for(model)
    routes = RouteRecorder(decoder._model, routing.examine(model), 8)
    check_choices(Scheduler(decoder, models.tokenizer(), 8, tokens_a_read, routes), model)


def test_a_reply_that_is_set_aside_has_experts_for_every_token(tiny):
    worker = worker_for(tiny("mixtral", **WIDE), files=WeightFiles(), records_routing=True)
    prompt = Span(None, 0, as_ids([0, 9, 17]))
    worker.add([Siblings(Request(prompt.tokens, 0, TOP_P), {0: 0})])
    while not worker._ended:
        worker.resume()
        for output in worker._engine.step() + worker._engine.step():
            worker._take(output)
        worker.hold("none")
    response = worker._ended[0]
    spans = [RoutedPrompt(prompt).before(response)]
    add_reply(spans, 0, 0, response)
    (datum,) = Trajectory(spans, [], None, "length").data()
    assert [each.start for each in datum.choices] == [0, 3, 5, 7, 9, 11, 13]
    experts = np.concatenate([each.experts for each in datum.choices])
    np.testing.assert_array_equal(experts[1:], read_by(models.build("mixtral", **WIDE), datum.tokens[:-1])[1])
    assert [len(each.nuclei.sizes) for each in datum.choices[1:]] == [2] * 6


def test_with_padded_rows(monkeypatch):
    monkeypatch.setattr("shardwise.rl.model.packed.obstacle", lambda model: "this test wants padding")
    test_they_are_those_of_transformers("mixtral", 1)


def test_a_replayed_graph_records_them_too():
    model = models.build("qwen3_moe", **WIDE)
    model.set_experts_implementation("batched_mm")  # the others read from the device on a CPU
    with replay.graphs_on_the_cpu() as graphs:
        decoder = decoder_for(model)
        routes = RouteRecorder(decoder._model, routing.examine(model), 16)
        graphs.replayed = 0
        check_choices(Scheduler(decoder, models.tokenizer(), 16, 2, routes), model)
    assert decoder.uses_graphs and graphs.replayed > 10
