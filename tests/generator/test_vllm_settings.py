"""What is decided about vLLM before it is imported."""

import os
from types import SimpleNamespace

import pytest

from shardwise import InputError
from shardwise.rl.generator import vllm as engine
from shardwise.serving import checks, environment
from shardwise.weights import device

GIB = 1 << 30


@pytest.mark.parametrize("version", ["0.32.0", "0.32.0+cpu", "0.33.1rc2", "0.35.0"])
def test_a_tested_version_passes_in_silence(version):
    assert checks.check_version(version) == []


@pytest.mark.parametrize("version", ["0.31.0", "0.36.0", "1.0.0", "dev", "0.1.dev9000+g1234"])
def test_an_untested_version_gets_a_notice(version):
    assert "has not been tested" in checks.check_version(version)[0]


@pytest.mark.parametrize("version", ["0.30.0", "0.8.5.post1"])
def test_an_old_version_is_refused(version):
    with pytest.raises(InputError, match=r"too old.*0\.32 to 0\.35"):
        checks.check_version(version)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({}, 2.1, 0.0), "rollout.temperature=2.1: vLLM takes at most 2"),
        (({}, 1.0, 3.0), "val.temperature=3: vLLM takes at most 2"),
        (({}, 0.009, 0.0), "rollout.temperature=0.009: vLLM would sample at 0.01"),
        (({"dtype": "half"}, 1.0, 0.0), "cannot set dtype, which comes from model.dtype"),
        (({"enable_batch_sharded_sampling": True}, 1.0, 0.0), "cannot set enable_batch_sharded_sampling"),
    ],
)
def test_faults_of_the_settings(arguments, message):
    with pytest.raises(InputError, match=message):
        checks.check_settings(*arguments)


def test_settings_at_the_limits_pass(caplog):
    checks.check_settings({"enable_batch_sharded_sampling": False}, 0.01, 2.0)
    checks.check_settings({}, 2.0, 0.0)
    assert not caplog.messages
    checks.check_settings({}, 1.0, 0.001)
    assert "val.temperature=0.001" in caplog.text


def test_lora_on_an_accelerator_needs_16_bits():
    checks.check_on_accelerator("bfloat16", 8)
    checks.check_on_accelerator("float32", 0)
    with pytest.raises(InputError, match=r"lora\.rank needs model\.dtype=bfloat16"):
        checks.check_on_accelerator("float32", 8)


@pytest.mark.parametrize(
    ("sleeps", "memory", "share"),
    [(False, None, None), (False, 40 * GIB, 0.5), (False, 80 * GIB, 0.92), (True, None, 0.7), (True, 20 * GIB, 0.25)],
)
def test_the_share_of_an_accelerators_memory(monkeypatch, sleeps, memory, share):
    monkeypatch.setattr(device, "total_bytes", lambda _: 80 * GIB)
    chosen = engine._memory_arguments(SimpleNamespace(sleeps=sleeps, memory=memory), None)
    assert (chosen.get("gpu_memory_utilization"), chosen.get("enable_sleep_mode", False)) == (share, sleeps)


def test_no_two_replicas_share_a_compile_cache(monkeypatch, tmp_path):
    def start(name, *, invariant=False):
        monkeypatch.setattr(os, "environ", {"VLLM_CACHE_ROOT": str(tmp_path)})
        return environment.set_variables(name, batch_invariant=invariant), os.environ

    first, of_first = start("generator 0")
    second, of_second = start("generator 1", invariant=True)
    other_run, of_other_run = start("generator 0")
    folders = {each["VLLM_CACHE_ROOT"] for each in (of_first, of_second, of_other_run)}
    assert len(folders) == 3 and all(folder.startswith(str(tmp_path)) for folder in folders)
    assert (of_first.get("VLLM_BATCH_INVARIANT"), of_second["VLLM_BATCH_INVARIANT"]) == (None, "1")

    first.close()
    later_run, of_later_run = start("generator 0")
    assert of_later_run["VLLM_CACHE_ROOT"] == of_first["VLLM_CACHE_ROOT"]
    for claim in (second, other_run, later_run):
        claim.close()
