import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from shardwise import InputError
from shardwise.base.sizes import parse_budget
from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.translate import translate
from shardwise.config.parsing import build, read_arguments, read_mapping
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
PPO = "algorithm.adv_estimator=gae critic.optim.lr=2e-5 trainer.critic_warmup=2 algorithm.lam=0.95 algorithm.gamma=0.9"
TEACHER = """
    distillation.enabled=True distillation.teacher_models.teacher_model.model_path=org/large distillation.nnodes=1
    distillation.distillation_loss.loss_mode=k1 distillation.distillation_loss.use_policy_gradient=True
    distillation.distillation_loss.loss_max_clamp=10.0 distillation.distillation_loss.distillation_loss_coef=0.5
"""
MEGATRON = """
    model_engine=megatron ~.actor.megatron.tensor_model_parallel_size=2 ~.actor.megatron.pipeline_model_parallel_size=2
    ~.actor.megatron.expert_model_parallel_size=4 ~.actor.megatron.param_offload=True ~.actor.megatron.use_mbridge=True
    ~.ref.megatron.tensor_model_parallel_size=8 ~.actor.optim.lr_decay_style=linear ~.actor.optim.min_lr=1e-7
    +~.actor.megatron.override_transformer_config.recompute_granularity=full
    +~.actor.optim.override_optimizer_config.optimizer_cpu_offload=True
    +~.actor.optim.override_optimizer_config.optimizer_offload_fraction=0.5
"""
ON_MEGATRON = "shardwise.trainer.backend=megatron"


def split(*texts):
    return [each.replace("~.", "actor_rollout_ref.") for text in texts for each in text.split()]


def config_of(text):
    given = Arguments(split(LEAST, text))
    return build(read_mapping(translate(given)) | read_arguments(given.native))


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


def test_ppo(caplog):
    config = config_of(f"{PPO} critic.model.path=org/critic critic.cliprange_value=0.3 ~.actor.optim.lr_warmup_steps=3")
    assert (config.critic.path, config.critic.lr, config.critic.warmup) == ("org/critic", 2e-5, 1)
    algorithm = config.algorithm
    assert (algorithm.advantage, algorithm.gamma, algorithm.lam, algorithm.value_clip) == ("gae", 0.9, 0.95, 0.3)
    assert "the critic shares actor_rollout_ref.actor.optim.lr_warmup_steps=3" in caplog.text
    assert config_of("critic.optim.lr=1 algorithm.lam=0.5 algorithm.kl_ctrl.kl_coef=1") == config_of("")


def test_kl_in_the_reward_a_reward_model_and_top_p():
    config = config_of(
        "algorithm.use_kl_in_reward=True algorithm.kl_penalty=mse ~.rollout.top_p=0.9 ~.rollout.top_k=20 "
        "reward.reward_model.enable=True reward.reward_model.model_path=org/rm reward.reward_model.rollout.name=vllm"
    )
    assert (config.algorithm.kl_reward, config.algorithm.kl_reward_estimator) == (0.001, "k2")
    assert (config.reward, config.rollout.top_p, config.rollout.top_k) == ("model:org/rm", 0.9, 20)


def test_a_teacher_beside_the_reward_or_alone():
    beside = config_of(TEACHER)
    assert (beside.teacher.path, beside.teacher.coef, beside.teacher.clip) == ("org/large", 0.5, 10)
    alone = config_of(f"{TEACHER} distillation.distillation_loss.use_task_rewards=False")
    assert (beside.reward, alone.reward, alone.teacher.coef) == ("verl", "none", 1)


def test_megatrons_layout_is_taken_only_for_that_back_end():
    trainer = config_of(MEGATRON).trainer
    assert (trainer.backend, trainer.tp, trainer.pp, trainer.ep) == ("fsdp", 1, 1, 1)
    config = config_of(f"{MEGATRON} {ON_MEGATRON}")
    trainer, offload = config.trainer, config.trainer.offload
    assert (trainer.backend, trainer.tp, trainer.pp, trainer.ep) == ("megatron", 2, 2, 4)
    assert (trainer.gradient_checkpointing, offload.optimizer, offload.optimizer_fraction) == (True, "host", 0.5)
    assert (config.optim.schedule, config.optim.final_lr_fraction) == ("linear", pytest.approx(0.1))


def test_routing_is_replayed_if_it_is_both_recorded_and_used():
    recorded, used = "~.rollout.enable_rollout_routing_replay=True", "~.actor.megatron.router_replay.mode=R3"
    replays = [config_of(each).trainer.replay_routing for each in (recorded, used, f"{recorded} {used}")]
    assert replays == [False, False, True]


def test_ones_own_function_stands_in_for_an_algorithm_that_we_lack():
    config = config_of("~.actor.policy_loss.loss_mode=sapo shardwise.algorithm.loss=own.py:sapo")
    assert config.algorithm.loss == "own.py:sapo"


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
        ("algorithm.adv_estimator=remax", "pass shardwise.algorithm.advantage=file.py:function"),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "shardwise has fixed"),
        ("critic.enable=True", "there is a critic just when"),
        ("trainer.critic_warmup=5", "only algorithm.adv_estimator=gae has a critic"),
        (f"{PPO} critic.ppo_epochs=2", "the critic shares the actor's, which is 1"),
        (f"{TEACHER} distillation.distillation_loss.loss_mode=k3", "shardwise has k1"),
        (f"{TEACHER} +distillation.teacher_models.math.model_path=org/math", "a run has one teacher"),
        ("reward.reward_model.enable=True", "model_path must be set"),
        ("reward.reward_model.enable=True custom_reward_function.path=f.py", "shardwise.reward=judge"),
        ("trainer.val_only=True", "needs data.val_files"),
        (f"{ON_MEGATRON} ~.actor.megatron.override_transformer_config.moe_z_loss_coeff=0.1", "no loss of its own"),
        (f"{ON_MEGATRON} ~.actor.megatron.override_transformer_config.fp8=e4m3", "does not know it"),
        (f"{ON_MEGATRON} ~.actor.megatron.dtype=float16", "shardwise has bfloat16"),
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
        assert config_of("~.model.use_liger=True trainer.default_hdfs_dir=null") == config_of("")
    assert "with no compilation: actor_rollout_ref.model.use_liger" in caplog.text
    assert "trainer.default_hdfs_dir" in caplog.text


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


def test_a_ppo_job_runs_and_val_only_repeats_its_last_validation(runs):
    more = f"custom_reward_function.path={REWARDS} +custom_reward_function.reward_kwargs.scale=2 ~.rollout.name=hf"
    more += " algorithm.use_kl_in_reward=True ~.rollout.top_p=0.9 trainer.n_gpus_per_node=1 ~.actor.optim.lr=1e-2"
    arguments = ["verl", "--config-name=ppo_trainer.yaml", *job(runs), *split(PPO, more, "data.truncation=left")]
    outcome = runs.main(arguments)
    assert outcome.code == 0, outcome.err
    assert all(line["critic/loss"] > 0 for line in runs.lines("run"))
    outcome = runs.main([*arguments, "trainer.val_only=True", "trainer.total_epochs=2"])
    assert json.loads(outcome.out) == runs.lines("run", "validation.jsonl")[-1]
    assert len(runs.lines("run")) == 3


def test_a_dapo_job_equals_the_run_of_its_printed_config(runs):
    reward = f"custom_reward_function.path={REWARDS} +custom_reward_function.reward_kwargs.scale=2 ~.rollout.name=hf"
    arguments = [*job(runs), *split(DAPO, reward)]
    assert runs.main(["verl", *arguments]).code == 0
    (runs.root / "c.yaml").write_text(runs.main(["verl", *arguments, "--print-config"]).out)
    assert runs.main(["train", runs.root / "c.yaml", f"run.dir={runs.root / 'native'}"]).code == 0
    assert runs.results("run") == runs.results("native")
    assert all(line["grad_norm"] > 0 and "reward/parts/acc" in line for line in runs.lines("run"))
