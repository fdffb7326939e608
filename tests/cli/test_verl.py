import itertools

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from shardwise import InputError
from shardwise.base.sizes import parse_budget
from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.translate import translate
from shardwise.config.parsing import build, read_mapping
from shardwise.rl.generator import text
from tests.support.runs import PROMPTS, REWARDS

LEAST = "algorithm.adv_estimator=grpo data.train_files=t.parquet ~.model.path=org/name ~.rollout.n=5"
DAPO = """
    algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc data.gen_batch_size=6
    algorithm.filter_groups.max_num_gen_batches=7 ~.actor.clip_ratio_high=0.28 ~.actor.clip_ratio_c=10.0
    reward.reward_manager.name=dapo +reward.reward_kwargs.overlong_buffer_cfg.enable=True
    +reward.reward_kwargs.overlong_buffer_cfg.len=4 ++reward.reward_kwargs.overlong_buffer_cfg.penalty_factor=1.0
    +~.model.override_config.max_position_embeddings=40000 data.truncation=left
"""


def split(*texts):
    return [each.replace("~.", "actor_rollout_ref.") for text in texts for each in text.split()]


def config_of(text):
    return build(read_mapping(translate(Arguments(split(LEAST, text)))))


def test_the_defaults_are_verls():
    config = config_of("")
    assert (config.rollout.prompts, config.algorithm.mini_batches, config.rollout.max_new_tokens) == (1024, 4, 512)
    assert (config.optim.lr, config.optim.weight_decay, config.algorithm.dual_clip) == (1e-6, 0.01, 3)
    assert (config.trainer.ranks, config.generator.replicas, config.generator.tp) == (8, 4, 2)
    assert (config.run.epochs, config.data.overlong, config.algorithm.kl_coef) == (30, "refuse", 0)


def test_dapo():
    config = config_of(DAPO)
    algorithm = config.algorithm
    assert (algorithm.filter_by, algorithm.filter_rounds, algorithm.filter_prompts) == ("acc", 7, 6)
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip) == (0.2, 0.28, 10)
    assert (algorithm.overlong_buffer, config.model.context, config.data.overlong) == (4, 40000, "truncate_left")


def test_fp8_is_by_blocks_with_verls_bucket():
    config = config_of("~.rollout.quantization=fp8")
    assert (config.generator.engine_args["quantization"], parse_budget(config.sync.budget)) == (
        "fp8_per_block",
        2 << 30,
    )
    chosen = config_of("~.rollout.quantization=fp8 ~.rollout.checkpoint_engine.update_weights_bucket_megabytes=64")
    assert parse_budget(chosen.sync.budget) == 64 << 20
    assert parse_budget(config_of("").sync.budget) == 256 << 20


@pytest.mark.parametrize("part", ["rollout", "actor.fsdp_config"])
def test_full_determinism(part):
    assert config_of(f"~.{part}.full_determinism=True").run.deterministic
    assert not config_of(f"~.{part}.full_determinism=False").run.deterministic


def test_multi_turn(tmp_path):
    tools = f"~.rollout.multi_turn.tool_config_path={tmp_path}/t.yaml ~.rollout.multi_turn.max_parallel_calls=2"
    assert config_of(tools) == config_of("~.rollout.multi_turn.enable=True") == config_of("")
    agent = config_of(f"{tools} ~.rollout.multi_turn.enable=True ~.rollout.multi_turn.max_user_turns=3").agent
    options = {"tool_config_path": f"{tmp_path}/t.yaml", "max_parallel_calls": 2}
    assert (agent.tools, agent.max_turns) == (["verl"], 4)
    assert agent.kwargs == {**options, "default_agent_loop": "single_turn_agent"}
    agent = config_of(f"{tools} ~.rollout.agent.default_agent_loop=tool_agent ~.rollout.agent.num_workers=2").agent
    assert (agent.kwargs["default_agent_loop"], agent.max_turns, agent.workers) == ("tool_agent", 512, 2)


def test_values_as_hydra_reads_them():
    config = config_of(
        "data.train_files=['a.parquet',b.parquet] trainer.experiment_name=0527 ~.actor.optim.betas=[0.9,0.95] "
        "+~.rollout.engine_kwargs.vllm.limit_mm_per_prompt={image:2} "
        "algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=0.5_5.0"
    )
    assert (config.data.train, config.run.name, config.optim.betas) == (["a.parquet", "b.parquet"], "0527", (0.9, 0.95))
    assert config.generator.engine_args["limit_mm_per_prompt"] == {"image": 2}
    assert (config.algorithm.importance_floor, config.algorithm.importance_cap) == (0.5, 5)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algorithm.adv_estimator=gae", "needs a critic"),
        ("algorithm.use_kl_in_reward=True", "is refused: KL goes in the loss"),
        ("~.rollout.top_p=0.9", "could not reproduce such a distribution"),
        ("~.rollout.agent.default_agent_loop=react", "shardwise has single_turn_agent, tool_agent"),
        ("~.actor.optim.lrr=1", "did you mean actor_rollout_ref.actor.optim.lr?"),
        ("~.actor.ppo_mini_batch_size=100", "must divide data.train_batch_size=1024"),
        ("~.actor.use_kl_loss=maybe", "must be True or False"),
        ("~.actor.policy_loss.loss_mode=geo_mean", "shardwise has vanilla, gspo, cispo"),
    ],
)
def test_what_would_change_the_result_is_refused(argument, message):
    with pytest.raises(InputError) as refusal:
        config_of(argument)
    assert message in str(refusal.value)


def test_a_key_with_no_effect_is_reported_with_the_reason(caplog):
    with caplog.at_level("INFO"):
        assert config_of("~.model.use_liger=True trainer.critic_warmup=0") == config_of("")
    assert "with no compilation: actor_rollout_ref.model.use_liger" in caplog.text
    assert "trainer.critic_warmup" in caplog.text


def test_printing_the_config_opens_nothing(runs):
    outcome = runs.main(["verl", "--print-config", *split(LEAST, "shardwise.sync.mode=direct")])
    assert (outcome.code, yaml.safe_load(outcome.out)["sync"]) == (0, {"mode": "direct"})


def job(runs):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"style": "rule", "ground_truth": "7"},
            "extra_info": {"index": index},
        }
        for index, prompt in enumerate(PROMPTS)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := runs.root / "train.parquet")
    return split(
        f"{LEAST} ~.model.path={runs.model} data.train_files={file} data.val_files={file} data.train_batch_size=2",
        "data.max_prompt_length=30 data.max_response_length=8 ~.actor.ppo_mini_batch_size=1 ~.rollout.name=vllm",
        f"trainer.n_gpus_per_node=2 trainer.total_epochs=1 trainer.default_local_dir={runs.root / 'run'}",
    )


def answer_in_turn():
    """A random model never writes a marked number."""
    texts = itertools.cycle(["so #### 7", "7", "#### 8", "#### 8 or #### 7", "#### 77", "", "#### 7"])
    text.completion = lambda *_: next(texts)


def test_a_job_runs_with_verls_rows_and_scorer(runs):
    arguments = ["verl", *job(runs), *split("data.filter_overlong_prompts=True ~.actor.use_kl_loss=True")]
    outcome = runs.main(arguments, answer_in_turn)
    assert outcome.code == 0, outcome.err
    assert [line["step"] for line in runs.lines("run")] == [1, 2, 3]
    samples = runs.lines("run", "samples/val-0.jsonl")
    assert [each["reward"] for each in samples] == [each["completion"].endswith("#### 7") for each in samples]
    assert runs.lines("run", "validation.jsonl")[0]["val/openai/gsm8k/mean@1"] == pytest.approx(2 / 6)
    assert "vLLM is not installed, so the built-in engine generates" in outcome.err


def test_a_dapo_job_equals_the_run_of_its_printed_config(runs):
    reward = f"custom_reward_function.path={REWARDS} +custom_reward_function.reward_kwargs.scale=2 ~.rollout.name=hf"
    arguments = [*job(runs), *split(DAPO, reward)]
    assert runs.main(["verl", *arguments]).code == 0
    (runs.root / "c.yaml").write_text(runs.main(["verl", *arguments, "--print-config"]).out)
    assert runs.main(["train", runs.root / "c.yaml", f"run.dir={runs.root / 'native'}"]).code == 0
    assert runs.results("run") == runs.results("native")
    assert all(line["grad_norm"] > 0 and "reward/parts/acc" in line for line in runs.lines("run"))
