import json
from functools import wraps

import pytest

from tests.support.runs import Runs

EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2}


def plan(runs, *settings):
    outcome = runs.main(["plan", "--json", *runs.arguments("run", *settings)[1:]])
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def record_links():
    import os
    from collections import Counter
    from pathlib import Path

    from shardwise.weights.sync import transfer

    original = transfer.plan

    @wraps(original)
    def recording(directory, pieces, reader, **options):
        copies, totals = original(directory, pieces, reader, **options), Counter()
        for copy in copies:
            totals[copy.holder] += copy.nbytes
        Path(os.environ["PIDS"], "links").write_text(json.dumps(sorted(totals.items())))
        return copies

    transfer.plan = recording


@pytest.mark.parametrize(
    ("architecture", "changes", "settings"),
    [
        ("llama", {}, "trainer.ranks=3 generator.replicas=2 model.dtype=bfloat16"),
        ("llama", {}, "trainer.ranks=2 model.dtype=bfloat16 sync.mode=direct"),
        ("qwen3_moe", {**EVEN, "num_experts": 4}, "trainer.ranks=4 trainer.tp=2"),
        ("deepseek_v3", {}, "trainer.ranks=4 trainer.replicas=2 model.dtype=bfloat16"),
        ("qwen2", {}, "trainer.ranks=2 lora.rank=3"),
        *(
            pytest.param("qwen3_moe", {**EVEN, "num_experts": 4}, settings, marks=pytest.mark.all_pairs)
            for settings in (
                "trainer.ranks=4 trainer.ep=2 trainer.cp=2",
                "trainer.ranks=4 trainer.ep=2 trainer.tp=2 lora.rank=3 lora.targets=all-linear",
            )
        ),
    ],
)
def test_the_bytes_are_those_of_a_real_run(tmp_path, tiny, architecture, changes, settings):
    runs = Runs(tmp_path, tiny(architecture, **changes))
    found = plan(runs, *settings.split())
    assert runs.attempt("run", "run.steps=1", *settings.split(), prepare=record_links).code == 0
    assert found["sync_bytes"] == runs.lines("run")[0]["sync/bytes"]
    links = [[rank, nbytes] for rank, reader, nbytes in found["links"] if reader == 0]
    assert links == json.loads((tmp_path / "scratch" / "links").read_text())


def test_it_needs_only_a_config_and_gives_a_verdict(runs, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama"}')  # the defaults are Llama 7B
    settings = ["plan", f"model.path={tmp_path / 'model'}", "model.dtype=bfloat16", "--device-memory=80GB"]
    settings += ["generator.engine=vllm", "generator.tp=2", "launch.colocate=true", "--bandwidth=1GB/s"]
    assert "it does NOT fit" in runs.main([*settings, "trainer.ranks=1"]).out
    found = json.loads(runs.main([*settings, "trainer.ranks=8", "--json"]).out)
    sizes = {item["what"]: item["nbytes"] for item in found["memory"]}
    assert (found["fits"], found["parameters"], sizes["moments"]) == (True, 6_738_415_616, 6_738_415_616)
    assert sizes["KV cache of 64 x 1280 tokens"] == 64 * 1280 * 32 * 2 * 4096 * 2 // 2
    assert found["sync_seconds"] == pytest.approx(found["gather_and_broadcast"]["seconds"] / 2, rel=1e-3)
