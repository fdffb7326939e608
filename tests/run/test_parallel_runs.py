"""Whole runs with context and expert parallelism: sync, checkpoints and export follow from the layout."""

import pytest
import transformers

from tests.run.test_layouts import LORA, assert_close_runs, compare_with_one_rank
from tests.support import models
from tests.support.runs import Runs

WIDE = pytest.mark.all_pairs
OFFLOADED = "trainer.offload.params=host trainer.offload.optimizer=disk trainer.offload.reference=disk"


@pytest.mark.parametrize(
    ("architecture", "changes", "first", "then"),
    [
        ("qwen3_5_moe_text", {}, "trainer.ranks=2 trainer.cp=2 trainer.ep=2", "run.seed=0"),
        pytest.param(
            "gpt_oss",
            {"num_local_experts": 2},  # fewer than ranks, so FSDP2 cuts each by its rows
            "trainer.ranks=4 trainer.ep=2 sync.mode=direct",
            "trainer.ranks=2 trainer.cp=2 trainer.ep=2 launch.colocate=true",
            marks=WIDE,
        ),
        pytest.param(
            "deepseek_v3",
            {},
            "trainer.ranks=3 trainer.cp=3",
            f"trainer.ranks=4 trainer.ep=2 trainer.replicas=2 {OFFLOADED}",
            marks=WIDE,
        ),
    ],
)
def test_it_is_the_run_of_one_rank_also_when_resumed_on_another_layout(
    tmp_path, tiny, architecture, changes, first, then
):
    compare_with_one_rank(tmp_path, tiny(architecture, **changes), first, then)


@WIDE
def test_so_is_it_with_adapters(tmp_path, tiny):
    runs = Runs(tmp_path, tiny("qwen3_moe", num_experts=4))
    runs.train("plain", *LORA)
    runs.train("run", *LORA, "trainer.ranks=4", "trainer.cp=2", "trainer.ep=2")
    assert_close_runs(runs, "run", "plain")
    assert runs.main(["eval", tmp_path / "run", f"data.val={runs.data}"]).code == 0


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("mamba", "trainer.cp=2", "trainer.cp: ranks cannot share the rows of this mamba model: it has recurrent"),
        ("llama", "trainer.cp=2 model.packing=false", "trainer.cp shares packed rows, so it needs model.packing"),
        ("llama", "trainer.cp=2 trainer.tp=2", "multiple of trainer.tp times trainer.cp"),
        ("llama", "trainer.ep=2 trainer.replicas=2", "multiple of trainer.ep times trainer.replicas"),
        ("llama", "trainer.ep=2", "trainer.ep: this llama model has no stacked experts"),
        ("qwen3_moe", "trainer.ep=2", "trainer.ep=2 must divide the 3 experts"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_any_worker_starts(tmp_path, tiny, architecture, settings, message):
    outcome = Runs(tmp_path, tiny(architecture)).attempt("run", "trainer.ranks=2", *settings.split())
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "scratch" / "trainer rank 0").exists()


def test_so_is_a_model_whose_fault_only_a_pass_shows(tmp_path):
    """Its layers keep to themselves what they are given for their attention."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.StableLmConfig(**sizes, num_hidden_layers=1, vocab_size=52)
    transformers.StableLmForCausalLM(config).save_pretrained(tmp_path / "model")
    models.tokenizer().save_pretrained(tmp_path / "model")
    outcome = Runs(tmp_path, tmp_path / "model").attempt("run", "trainer.ranks=2", "trainer.cp=2", "run.dry=true")
    assert (outcome.code, "stablelm model: its attention cannot be replaced" in outcome.err) == (2, True), outcome.err
