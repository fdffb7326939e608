"""The nuclei and the experts that the built-in engine reports."""

import pytest

from shardwise.rl.generator.builtin.routes import RouteRecorder
from shardwise.rl.generator.builtin.scheduler import Scheduler
from shardwise.rl.model import routing
from tests.generator.test_step import decoder_for
from tests.support import models, replay
from tests.support.choices import WIDE, check_choices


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
