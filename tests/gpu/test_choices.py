"""Nuclei and experts on this machine's accelerator. Without one, the same tests rehearse on the CPU."""

import torch

from shardwise.rl.algorithms import scores
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.weights import device
from tests.support import models
from tests.support.choices import WIDE, check_choices
from tests.trainer.test_replay import DISTRIBUTION, sampled_and_then_changed


def test_the_engine_reports_those_of_transformers(tiny):
    settings = ModelSettings(str(tiny("mixtral", **WIDE)), "float32"), GeneratorSettings(), LoraSettings()
    setup = GeneratorSetup(*settings, "g", [0], 1 << 20, 200, files=WeightFiles(), records_routing=True)
    check_choices(BuiltinEngine(setup, models.tokenizer()), models.build("mixtral", **WIDE))


def test_scores_within_nuclei_are_those_of_the_host():
    logits, targets, table, _ = sampled_and_then_changed()

    def values_and_gradient(on):
        own, fused = logits.to(on).requires_grad_(), scores.can_fuse(on, torch.float32)
        found = torch.stack(scores.score(own, targets.to(on), DISTRIBUTION, fused=fused, nuclei=table))
        return found.detach().cpu(), torch.autograd.grad(found.sum(), own)[0].cpu()

    found, wanted = values_and_gradient(device.select(0)), values_and_gradient(device.HOST)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
