"""Nuclei and experts on this machine's accelerator. Without one, the same tests rehearse on the CPU."""

from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.weights import device
from tests.support import models
from tests.support.choices import WIDE, check_choices
from tests.trainer.test_replay import check_scores


def test_the_engine_reports_those_of_transformers(tiny):
    settings = ModelSettings(str(tiny("mixtral", **WIDE)), "float32"), GeneratorSettings(), LoraSettings()
    setup = GeneratorSetup(*settings, "g", [0], 1 << 20, 200, files=WeightFiles(), records_routing=True)
    check_choices(BuiltinEngine(setup, models.tokenizer()), models.build("mixtral", **WIDE))


def test_scores_are_over_the_samplers_ids():
    check_scores(device.select(0))
