"""Which devices a run takes, and how it uses their memory."""

import os
from unittest import mock

import pytest
import torch
import transformers

from shardwise import InputError, RunError
from shardwise.base import memory
from shardwise.config import parsing
from shardwise.rl.records.requests import Sampling
from shardwise.rl.trainer.messages import DeviceFacts
from shardwise.rl.workers.placement import Seat, place
from shardwise.run.arrangement import arrange, arrange_without_accelerators
from shardwise.run.trainer_setup import start_trainer
from shardwise.weights import device, disk
from shardwise.weights.device import choice
from shardwise.weights.transport import arena

GIB = 1 << 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The config of a model with 1.5B parameters: 23 GiB to train, and 5.8 GiB in two slots."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("large")
    transformers.Qwen2Config(**sizes, num_hidden_layers=28, tie_word_embeddings=True).save_pretrained(folder)
    return folder


def config_of(model, settings):
    given = [f"model.path={model}", "data.train=unused.jsonl", "rollout.prompts=32", "rollout.n=8", *settings.split()]
    return parsing.build(parsing.read_arguments(given))


def arranged(model, gib, settings="", hosts=1, accelerators=1, peers=True):
    config = config_of(model, settings)
    layout = config.trainer.ranks, config.generator.replicas, config.generator.tp
    placement = place(*layout, hosts, accelerators, config.launch.colocate, config.launch.oversubscribe)
    facts = [
        DeviceFacts("cuda", "a GPU", "bfloat16", gib * GIB, list(range(accelerators)) if peers else seat.devices)
        for seat in placement.trainer
    ]
    return arrange(config, placement, facts, model, 1024)


@pytest.mark.parametrize(
    ("gib", "settings", "parks", "slots"),
    [
        (78, "", False, "device"),
        (50, "", False, "host"),
        (42, "", True, "device"),
        (36, "", True, "host"),
        (62, "rollout.prompts=256", True, "device"),  # their keys and values do not fit beside the trainer
        (62, "rollout.prompts=256 generator.batch=64", False, "device"),
        (50, "sync.slots=device", True, "device"),
        (78, "launch.park=true sync.slots=host", True, "host"),
        (36, "launch.park=false", False, "host"),
        (78, "sync.mode=direct", False, "host"),
        (78, "sync.transport=tcp", False, "host"),
        (78, "trainer.offload.params=host", False, "host"),
    ],
)
def test_on_one_device(model, gib, settings, parks, slots):
    assert arranged(model, gib, settings)[:2] == (parks, slots)


def test_an_engine_that_stays_beside_the_trainer_gets_the_rest(model):
    assert 11 * GIB < arranged(model, 78).generator_memory < (78 - 23 - 5.8) * GIB
    assert arranged(model, 42).generator_memory is None


def test_slots_stay_on_the_host_where_the_generator_could_not_read_the_device(model):
    assert arranged(model, 78, accelerators=2) == (False, "device", None, False)
    assert arranged(model, 78, accelerators=2, peers=False).slots == "host"
    assert arranged(model, 78, hosts=2).slots == "host"


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ("", True),
        ("generator.replicas=2 launch.colocate=true", True),
        *((each, False) for each in ("trainer.ranks=2", "model.dtype=bfloat16", "lora.rank=2", "rollout.ahead=1")),
        *((each, False) for each in ("launch.colocate=false", "sync.slots=host", "sync.delta=true")),
    ],
)
def test_weights_are_shared_only_where_a_copy_would_be_the_same_and_none_is_asked_for(model, settings, shares):
    config = config_of(model, settings)
    placement = place(config.trainer.ranks, config.generator.replicas, 1, 1, 0, config.launch.colocate)
    assert arrange_without_accelerators(config, placement, lockstep=True).shares == shares
    assert not arrange_without_accelerators(config, placement).shares


def test_device_slots_need_an_accelerator(model):
    with pytest.raises(InputError, match=r"sync\.slots=device needs an accelerator"):
        arrange_without_accelerators(config_of(model, "sync.slots=device"), place(1, 1, 1, 1, 0, None))


def test_ranks_share_an_accelerator_only_when_asked_and_then_seem_to_nccl_to_be_on_other_hosts(model):
    with pytest.raises(InputError, match=r"need 3 accelerators, but there are 2; .* launch\.oversubscribe"):
        place(3, 1, 1, 1, 2, None)
    placement, workers = place(3, 1, 1, 1, 2, None, oversubscribe=True), mock.Mock()
    assert placement.trainer == [Seat(0, [0]), Seat(0, [1]), Seat(0, [0])]
    start_trainer(workers, config_of(model, "trainer.ranks=3"), model, placement, Sampling(1.0, 1, 46, (), ()))
    first, alone, third = (call.args[0].environment.get("NCCL_HOSTID") for call in workers.start.call_args_list)
    assert (alone, len({first, third} - {None})) == (None, 2)


def test_these_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(choice, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(choice, "kind", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("the driver is too old")))


def test_an_unusable_gpu_is_refused_unless_it_is_hidden(unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(RunError, match=r"(?s)the driver is too old.*CUDA_VISIBLE_DEVICES="):
        device.select(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.select(0) == device.HOST


def test_a_torch_without_cuda_says_that_it_leaves_the_gpu_unused(unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with mock.patch.object(choice.log, "warning") as warning:
        assert device.select(0) == device.HOST
    assert "built without CUDA" in warning.call_args.args[0]


def test_a_kernel_that_keeps_no_peak_gives_what_is_resident(tmp_path, monkeypatch):
    (tmp_path / "status").write_text("Name:\tpython\nVmSize:\t900 kB\nVmRSS:\t123 kB\n")
    monkeypatch.setattr(memory, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(memory, "_carried", [memory.Peak()])
    assert memory.take_peak().host == 123 << 10


def test_a_torch_that_cannot_move_storages_refuses_what_needs_it(tmp_path):
    with mock.patch.object(disk, "torch", mock.Mock(UntypedStorage=object, __version__="2.11.0")):
        with pytest.raises(InputError, match=r"offloading to disk needs torch 2\.1. or later, and this is torch 2\.11"):
            disk.adopt([torch.ones(3)], tmp_path)
        with pytest.raises(InputError, match="a direct push of tensors on the host needs"):
            arena.adopt([torch.ones(3)])
