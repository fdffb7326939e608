"""Whole runs with a critic, a teacher and KL in the reward, judged by plain transformers and by verl."""

import shutil
import signal
from functools import partial, wraps

import numpy as np
import pytest
import torch
import transformers

import shardwise
from shardwise.rl.trainer.worker import TrainerWorker
from shardwise.weights.checkpoint.commit import DiskCommit
from tests.run.test_layouts import assert_close_runs
from tests.run.test_resume import assert_same, signal_everyone_in
from tests.run.test_session import config_of, in_a_driver
from tests.support import models, real_verl
from tests.support.runs import Runs
from tests.support.store import prepare_driver

PPO = ("algorithm.advantage=gae", "algorithm.gamma=0.9", "algorithm.lam=0.8", "critic.lr=3e-3")
FORKING = """
async def forking(policy, row):
    asked = [{"role": "user", "content": row["prompt"]}]
    first = await policy.chat(asked)
    replies = [await policy.chat([*asked, first.message, {"role": "user", "content": each}]) for each in "xy"]
    return sum(replies[0].tokens) % 5
"""


@pytest.fixture
def teacher(tiny):
    return tiny("qwen3", vocab_size=64)


def sampled(record, name):
    return torch.tensor([each for span in record["spans"] if span["logprobs"] is not None for each in span[name]])


@torch.no_grad()
def plain_logprobs(folder, records):
    """For each record, of its sampled tokens in order, each span read after its ancestors."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for record in records:
        paths, parts = [], []
        for span in record["spans"]:
            paths.append(([] if span["parent"] is None else paths[span["parent"]]) + span["tokens"])
            if span["logprobs"] is not None:
                logits = model(torch.tensor([paths[-1]])).logits[0, -len(span["tokens"]) - 1 : -1, :47] / 0.8
                parts.append(logits.log_softmax(-1).gather(1, torch.tensor(span["tokens"])[:, None])[:, 0])
        found.append(torch.cat(parts))
    return found


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).double()


def verls_advantages(runs, step, estimator, kl_reward, gamma):
    records, core = runs.lines("run", f"samples/step-{step}.jsonl"), real_verl.module("trainer.ppo.core_algos")
    logprobs = padded([sampled(record, "logprobs") for record in records])
    mask = padded([torch.ones(len(record["tokens"])) for record in records])
    kl = core.kl_penalty(logprobs, padded(plain_logprobs(runs.model, records)), "k3") * mask
    rewards = -kl_reward * kl
    for row, record in zip(rewards, records, strict=True):
        row[len(record["tokens"]) - 1] += record["reward"]
    assert runs.lines("run")[step - 1]["kl_reward"] == pytest.approx((kl.sum() / mask.sum()).item(), abs=1e-5)
    assert kl.sum() > 0.01
    if estimator == "gae":
        values = padded([sampled(record, "values") for record in records])
        advantages, returns = core.compute_gae_advantage_return(rewards, values, mask, gamma, 0.8)
        loss, _ = core.compute_value_loss(values, returns, values, mask, 0.5)
        assert values.any() and runs.lines("run")[step - 1]["critic/loss"] == pytest.approx(loss.item(), 1e-4)
        return advantages * mask
    config = real_verl.module("trainer.config").AlgoConfig(gamma=gamma)
    index = np.array([record["group"] for record in records])
    arguments = {"token_level_rewards": rewards, "response_mask": mask, "index": index, "config": config}
    return core.get_adv_estimator_fn(estimator)(**arguments)[0]


def note_who_stays(file):
    """Have the trainer write down which models still hold memory once its weights are parked."""
    park = TrainerWorker.park

    @wraps(park)
    def noting(worker, part, *arguments):
        park(worker, part, *arguments)
        held = {name: each.holdings() for name, each in (worker._learners | worker._frozen).items()}
        tensors = {name: (*each.weights, *each.moments) for name, each in held.items()}
        stays = {name: any(each.untyped_storage().nbytes() for each in own) for name, own in tensors.items()}
        if part == "params":
            file.write_text(" ".join(f"{name}={stays[name]}" for name in sorted(stays)))

    TrainerWorker.park = noting


def test_forking_agents_get_verls_advantages_and_the_teachers_term(runs, teacher):
    (runs.root / "agent.py").write_text(FORKING)
    settings = [*PPO, "critic.warmup=1", "algorithm.kl_reward=0.7", "algorithm.kl_reward_estimator=k3"]
    settings += [f"teacher.path={teacher}", "teacher.coef=0.3", "teacher.clip=1", f"data.val={runs.data}"]
    settings += [f"agent.rollout={runs.root}/agent.py:forking", "trainer.micro_batch_tokens=200"]
    settings += ["run.memory_snapshot=true", "launch.colocate=true"]
    outcome = runs.attempt("run", *settings, prepare=partial(note_who_stays, runs.root / "stays"))
    assert outcome.code == 0, outcome.err
    # The generator reads the policy's own weights.
    assert (runs.root / "stays").read_text() == "critic=False policy=True reference=False teacher=False"
    lines, records = runs.lines("run"), runs.lines("run", "samples/step-3.jsonl")
    assert ["grad_norm" in line for line in lines] == [False, True, True]
    assert lines[1]["kl_reward"] < 1e-9 and lines[0]["critic/value"] == pytest.approx(0, abs=1e-6)
    assert [line["critic/lr"] for line in lines] == [1.5e-3, 3e-3, 3e-3] and lines[2]["forks/mean"] >= 1
    assert all(holder in outcome.err for holder in ("critic's moments", "teacher; to lower it", "reference model"))

    gaps = padded(plain_logprobs(teacher, records)) - padded([sampled(record, "logprobs") for record in records])
    expected = verls_advantages(runs, 3, "gae", 0.7, 0.9) + 0.3 * gaps.clamp(-1, 1)
    torch.testing.assert_close(padded([sampled(each, "advantages") for each in records]), expected, atol=1e-4, rtol=0)
    tokens = lines[2]["tokens/generated"]
    assert gaps.abs().max() > 1 and lines[2]["teacher/kl"] == pytest.approx(-gaps.sum().item() / tokens, abs=1e-5)
    assert lines[2]["loss"] == pytest.approx(-expected.sum().item() / tokens, abs=1e-4)

    held_out = runs.lines("run", "samples/val-0.jsonl")
    own, teachers = (torch.cat(plain_logprobs(folder, held_out)).mean().item() for folder in (runs.model, teacher))
    assert runs.lines("run", "validation.jsonl")[0]["val/teacher/kl"] == pytest.approx(own - teachers, abs=1e-5)


@pytest.mark.parametrize(("ours", "theirs"), [("reinforce++", "reinforce_plus_plus"), ("rloo", "rloo")])
def test_kl_in_the_reward_needs_no_critic(runs, ours, theirs):
    settings = ["algorithm.kl_reward=0.7", "algorithm.kl_reward_estimator=k3", "algorithm.gamma=0.9", "run.steps=2"]
    runs.train("run", f"algorithm.advantage={ours}", *settings)
    found = padded([sampled(record, "advantages") for record in runs.lines("run", "samples/step-2.jsonl")])
    torch.testing.assert_close(found, verls_advantages(runs, 2, theirs, 0.7, 0.9), atol=1e-4, rtol=0)
    assert folders(runs.root / "run") == ["step-2"]


def test_a_teacher_alone_draws_the_policy_to_it(runs, teacher):
    settings = [f"teacher.path={teacher}", "reward=none", "rollout.n=1", "rollout.prompts=24", "run.steps=10"]
    held_out = [f"data.val={runs.data}", "val.n=8", "val.temperature=0.8", "val.every=5", "checkpoint.keep=1"]
    outcome = runs.train("run", *settings, *held_out)
    first, middle, last = (line["val/teacher/kl"] for line in runs.lines("run", "validation.jsonl"))
    assert 0 < last < middle < 0.85 * first
    assert runs.steps_saved("run") == [10] and "rewards cannot teach" not in outcome.err


def folders(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_run_with_a_critic_a_reference_and_a_teacher_is_killed_and_goes_on(runs, teacher):
    settings = [*PPO, f"teacher.path={teacher}", "algorithm.kl_coef=0.05", "algorithm.kl_reward=0.1", "run.steps=5"]
    settings += ["algorithm.mini_batches=2", "trainer.ranks=2", "checkpoint.every=1", "checkpoint.keep=2"]
    runs.train("unbroken", *settings)
    assert folders(runs.root / "unbroken") == ["critic-4", "critic-5", "step-4", "step-5"]

    # It dies when the third critic is saved, and the third step is not.
    kill = partial(signal_everyone_in, DiskCommit, "finish", 6, signal.SIGKILL)
    with pytest.raises(EOFError):
        runs.attempt("run", *settings, "checkpoint.background=true", prepare=kill)
    assert "critic-3" in folders(runs.root / "run") and runs.steps_saved("run") == [1, 2]
    shutil.copytree(runs.root / "run", runs.root / "moved")
    parked = ["launch.colocate=true", "launch.park=true"]
    assert "step-2" in runs.train("run", *settings, *parked).err
    assert_same(runs, "run", (runs.results("unbroken"), runs.tensors("unbroken")))
    assert folders(runs.root / "run") == folders(runs.root / "unbroken")

    # A step whose critic is from another save is no checkpoint. This resume also has another layout.
    shutil.rmtree(runs.root / "moved/checkpoints/critic-2")
    (runs.root / "moved/checkpoints/critic-3").rename(runs.root / "moved/checkpoints/critic-2")
    outcome = runs.train("moved", *settings, "trainer.ranks=1", "trainer.offload.optimizer=disk")
    assert "critic-2 is from another save" in outcome.err
    assert (runs.root / "moved/checkpoints/damaged-step-2/critic/manifest.json").exists()
    assert_close_runs(runs, "moved", "unbroken")


def test_a_critic_beside_adapters_lives_at_a_url(runs):
    store = runs.root / "store"
    settings = [*PPO, "lora.rank=2", "checkpoint.every=1", "checkpoint.keep=2", "run.steps=4"]
    runs.train("on-disk", *settings)
    settings.append(f"checkpoint.url=file://{store}")
    prepare = partial(prepare_driver, {}, runs.root)
    assert runs.attempt("lost", *settings, "run.steps=3", "checkpoint.background=true", prepare=prepare).code == 0
    saved = sorted(path.parent.name for path in store.glob("checkpoints/*/manifest.json"))
    assert saved == ["critic-2", "critic-3", "step-2", "step-3"]
    (store / "checkpoints/critic-3/manifest.json").unlink()
    outcome = runs.attempt("resumed", *settings, prepare=prepare)
    assert "critic-3 is missing" in outcome.err and runs.results("resumed") == runs.results("on-disk")


def fit_values(config):
    """An own loop whose config names no critic. Returns its values when it begins, and when it has saved."""
    data = [shardwise.Datum([0, 5, 6, 7], [0, 0, 1, 1], returns=1.0)]
    with shardwise.Session(config) as session:
        session.restore()
        (first,) = session.forward(data, model="critic")
        session.forward_backward(data, loss="value", model="critic")
        session.optim_step(model="critic")
        session.save(session.step + 1)
        return first.tolist(), session.forward(data, model="critic")[0].tolist()


def test_a_sessions_critic_is_made_at_its_first_use_and_restored(runs):
    config = config_of(runs, "run", "critic.lr=2e-3")
    (zeros, saved), (restored, _) = (in_a_driver(runs, fit_values, config) for _ in range(2))
    assert zeros == [0] * 4 and restored == saved and saved[:2] == [0, 0] and min(saved[2:]) > 0.01


@pytest.mark.all_pairs
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", "model.dtype=bfloat16 trainer.ranks=2 rollout.ahead=1"),
        ("llama", "rollout.top_p=0.8 algorithm.mask_truncated=true algorithm.epochs=2 rollout.max_new_tokens=30"),
        ("qwen3_moe", "trainer.replay_routing=true algorithm.loss=gspo"),
    ],
)
def test_they_combine_with_the_other_features_and_commands(tmp_path, tiny, architecture, settings):
    """The teacher is the model itself, so at first it has nothing to teach."""
    runs = Runs(tmp_path, tiny(architecture))
    chosen = [*PPO, f"teacher.path={runs.model}", "algorithm.kl_reward=0.1", f"data.val={runs.data}", *settings.split()]
    runs.train("run", *chosen)
    first, *_, last = runs.lines("run")
    assert abs(first["teacher/kl"]) < (0.02 if "bfloat16" in settings else 1e-5) and last["critic/value"] != 0
    for command in (["export", tmp_path / "run", tmp_path / "out"], ["eval", tmp_path / "run"]):
        assert runs.main(command).code == 0
    assert "teacher" in runs.main(["plan", *runs.arguments("run", *chosen)[1:]]).out


def test_a_teacher_or_critic_that_does_not_fit_is_refused_before_any_worker(runs, teacher, tiny):
    other = shutil.copytree(teacher, runs.root / "other")
    path = other / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 4', '"A": 4'))
    (other / "model.safetensors").unlink()
    holed = shutil.copytree(teacher, runs.root / "holed")
    models.edit_weights(holed / "model.safetensors", {"model.norm.weight": None})
    for settings, message in {
        f"teacher.path={other}": "another tokenizer than the model. They differ in 1 ids: 4 is 'a' to the model",
        f"critic.path={holed}": "critic.path: the weights in",
        f"teacher.path={tiny('qwen3', max_position_embeddings=30)}": "the teacher's context is 30 tokens",
        f"teacher.path={tiny('qwen3', vocab_size=40)}": "the teacher has 40 ids, and the model has 47",
        f"teacher.path={runs.root}/none": "teacher.path: there is no folder",
        "critic.warmup=2": "critic.warmup needs algorithm.advantage=gae",
    }.items():
        outcome = runs.attempt("run", settings)
        assert outcome.code == 2 and message in outcome.err, outcome.err
        assert not (runs.root / "run").exists()
