"""What programs and stored files rely on. A change here breaks a user, so it must be a decision."""

import inspect
import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import shardwise
from shardwise.config import schema

SIGNATURES = {
    "Publisher": "state address * mode rank world_size dtype rename secret interface group lease_seconds timeout "
    "slots budget delta full_every",
    "Publisher.push": "self version",
    "Publisher.reclaim": "self",
    "Publisher.wait": "self version readers timeout",
    "Subscriber": "state address * budget transport delta verify relay rename name secret interface group",
    "Subscriber.fetch": "self version * exact timeout",
    "Subscriber.pull": "self version * exact timeout",
    "PullReport": "version bytes seconds transport delta verified",
    "Shard": "tensor shape offset",
    "BlockScaled": "weight scale block",
    "MegatronModel": "model config",
    "flat_shards": "flat shape start within",
    "train": "config * reward tools environment rollout data val loss lora callback",
    "Session": "config * reward tools environment rollout",
    "Session.restore": "self",
    "Session.rollout": "self rows function n",
    "Session.forward": "self data model",
    "Session.forward_backward": "self data loss model * logprobs",
    "Session.optim_step": "self lr model",
    "Session.sync": "self",
    "Session.save": "self step extra",
    "Span": "parent turn tokens logprobs version experts images nuclei",
    "Trajectory": "spans messages reward stop_reason completion parts tool_calls tool_errors state",
    "Trajectory.data": "self advantage * weight",
    "Datum": "tokens weights columns * images choices",
    "Policy.chat": "self messages tools max_tokens stop",
    "Policy.sample": "self token_ids max_tokens stop",
    "load": "state path * budget rename device",
    "save": "path * model optimizer scheduler state extra budget background group timeout",
    "restore": "path * model optimizer scheduler state budget group timeout check_first",
}
ERRORS = [
    "ShardwiseError",
    "InputError",
    "LayoutError",
    "CheckpointError",
    "SyncError",
    "DeadlineError",
    "RunError",
    "LimitError",
]
KEYS = """model.path model.dtype data.train data.val reward run.dir run.steps run.seed run.dry rollout.prompts rollout.n
rollout.max_new_tokens rollout.temperature optim.lr trainer.ranks trainer.micro_batch_tokens trainer.offload.optimizer
trainer.offload.params generator.engine generator.replicas generator.tp generator.python sync.mode sync.budget
checkpoint.every launch.backend launch.colocate"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    target = shardwise
    for part in name.split("."):
        target = getattr(target, part)
    parameters = inspect.signature(target).parameters.values()
    by_position = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
    by_keyword = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
    assert " ".join(by_position + ["*"] * bool(by_keyword) + by_keyword) == SIGNATURES[name]


def test_public_names_and_config_keys():
    assert set(shardwise.__all__) == {*ERRORS, *(name.partition(".")[0] for name in SIGNATURES)}
    assert set(KEYS.split()) <= schema.keys().keys()


@pytest.mark.parametrize("name", ERRORS)
def test_errors_share_a_root_and_cross_processes(name):
    error = pickle.loads(pickle.dumps(getattr(shardwise, name)("why")))
    assert isinstance(error, shardwise.ShardwiseError)
    assert (type(error).__name__, str(error)) == (name, "why")


def test_no_two_classes_share_a_name():
    sources = [path.read_text() for path in Path(shardwise.__file__).parent.rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_library_imports_without_transformers():
    code = "import sys; sys.modules['transformers'] = None; from shardwise import *; print(Publisher.__name__)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "Publisher\n"
    )


def test_a_checkpoint_of_format_1_opens():
    """Two FSDP2 ranks saved it after three steps with every gradient 1, from weights of 1."""
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    folder = Path(__file__).parent / "checkpoint" / "format-1"
    assert shardwise.restore(folder, model=model, optimizer=optimizer, scheduler=scheduler) == {"position": (1, 2)}
    assert model.weight.flatten().tolist() == pytest.approx([0.75] * 6)
    assert optimizer.state[model.bias]["exp_avg"].tolist() == pytest.approx([0.271] * 3)
    assert (optimizer.state[model.bias]["step"], scheduler.get_last_lr(), scheduler.milestones) == (3, [0.05], {2: 1})
