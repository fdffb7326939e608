"""verl's names, and its keys that have no counterpart here.

In a pattern `*` stands for any text, `~` for `actor_rollout_ref`, and `@` for the actor's Megatron overrides.
"""

ALL = "actor_rollout_ref"
ACTOR, MODEL, ROLLOUT = (f"{ALL}.{part}" for part in ("actor", "model", "rollout"))
KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32", None: "auto"}

NO_EFFECT_ON_FSDP = {
    "the trainer is FSDP2, unless you pass shardwise.trainer.backend=megatron": """
        ~.*strategy ~.*.megatron.* *model_engine""",
    "a sequence is split over ranks only if you pass shardwise.trainer.cp; the gradient is the same": """
        *ulysses_sequence_parallel_size""",
}

NO_EFFECT_ON_MEGATRON = {
    "shardwise.trainer.backend has chosen Megatron": "~.*strategy *model_engine *ulysses_sequence_parallel_size",
    "the model is read from its Hugging Face files, and checkpoints are ours": "~.*.megatron.*dist_c* ~.*bridge",
    "the reference has the policy's layout": "~.ref.megatron.*",
    "trainer and generator take turns on the device, and so leave it to each other": "~.actor.megatron.*_offload",
    "on Megatron a sequence is never split over ranks; the gradient is the same, but a long one needs more memory": """
        ~.actor.megatron.*context_parallel* @.context_parallel_* ~.actor.megatron.max_seqlen_per_dp_cp_rank
        ~.actor.megatron.pad_*""",
    "the rest of the layout follows from trainer.tp, trainer.pp and trainer.ep; the gradient is the same": """
        ~.actor.megatron.virtual_pipeline_* ~.actor.megatron.expert_tensor_parallel_size *.sequence_parallel
        *.use_distributed_optimizer ~.actor.megatron.use_megatron_fsdp ~.actor.megatron.override_ddp_config.*
        @.account_for_* @.num_layers_in_* @.deallocate_pipeline_outputs""",
    "the back end chooses its kernels, and computes either whole layers again or none": """
        @.*_fusion @.use_fused_* @.use_flash_attn @.use_naive_l2norm @.attention_backend @.persist_layer_norm
        @.moe_grouped_gemm @.moe_enable_deepep @.moe_token_dispatcher_type @.moe_shared_expert_overlap
        @.moe_router_dtype @.recompute_*""",
    "the model's own config decides it": "@.normalization @.swiglu @.moe_router_enable_expert_bias",
}

NO_EFFECT = {
    "masters and gradients are always fp32, and sharded layer by layer": """
        ~.*.fsdp_config.wrap_policy.* ~.*.fsdp_config.reshard_after_forward ~.*.fsdp_config.forward_*
        ~.*.fsdp_config.use_orig_params ~.*.fsdp_config.model_dtype ~.*.fsdp_config.mixed_precision.*
        ~.*.fsdp_config.use_no_sync_* ~.*.fsdp_config.turbo_config.* ~.ref.fsdp_config.*
        ~.actor.optim.override_optimizer_config.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer
        ~.actor.optim.optimizer_impl ~.actor.optim.total_training_steps ~.actor.optim.zero_indexed_step""",
    "trainer and generator always leave the device to each other": """
        ~.actor.fsdp_config.param_offload ~.actor.fsdp_config.optimizer_offload ~.rollout.free_cache_engine
        ~.rollout.multi_stage_wake_up ~.hybrid_engine""",
    "samples are always packed and balanced, and logits computed in chunks": """
        ~.*use_remove_padding ~.*use_fused_kernels ~.model.fused_kernel_options.* ~.*entropy_from_logits_*
        ~.*entropy_checkpointing ~.*pad_to_length* ~.actor.use_prefix_grouper trainer.balance_batch""",
    "the model runs as transformers has it, with no compilation": """
        ~.*use_torch_compile ~.model.use_liger ~.model.tiled_mlp.* ~.model.override_config.attn_implementation""",
    "every pass uses the micro-batches of training": "~.*.log_prob_* data.val_batch_size",
    "weights are pulled box by box from the trainer's shards": """
        ~.rollout.load_format ~.rollout.layered_summon ~.rollout.checkpoint_engine.* ~.model.lora.merge""",
    "log-probabilities and entropy are always recorded": "~.rollout.calculate_log_probs ~.actor.calculate_entropy",
    "generation is always by whole requests, and scored as it goes": """
        ~.rollout.mode ~.rollout.agent.num_workers ~.rollout.disable_log_stats trainer.use_v1 transfer_queue.*
        algorithm.filter_groups.max_inflight_gen_batches reward_model.launch_reward_fn_async
        ~.rollout.skip_tokenizer_init""",
    "the tokens that were sampled are always those that are trained on": """
        ~.rollout.multi_turn.use_inference_chat_template ~.rollout.multi_turn.tokenization_sanity_check_mode""",
    "tools are those of `multi_turn`, and a row gives its `tools_kwargs` if it has any": """
        data.tool_config_path data.function_tool_path data.need_tools_kwargs""",
    "vLLM is the engine": "~.rollout.engine_kwargs.sglang.* ~.rollout.engine_kwargs.trtllm.*",
    "remote code is never run; a model that needs it is refused": "*.trust_remote_code",
    "dropout is always off": "~.model.override_config.*drop*",
    "the data is read once, by one process, with the model's own image processor": """
        data.*_workers data.return_* *.use_shm data.image_patch_size data.validation_shuffle""",
    "all randomness comes from `data.seed`": "~.*seed ~.*.full_determinism ~.actor.shuffle",
    "every sample is written to the run folder": """
        trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir""",
    "a checkpoint always has weights and optimizer; `shardwise export` makes a model of it": """
        ~.actor.checkpoint.* trainer.del_local_ckpt_after_load trainer.esi_redundant_time""",
    "a run resumes from its own folder": "trainer.resume_from_path",
    "a critic, which only gae has, shares the policy's ranks, micro-batches, offload and checkpoints": """
        critic.* trainer.max_critic_ckpt_to_keep algorithm.lam""",
    "a reward model or a teacher, if the job has one, is sharded over the trainer's ranks": """
        reward.reward_model.* reward_model.model.* reward_model.rollout.* distillation.n_gpus_per_node
        distillation.nnodes distillation.teacher_key distillation.teacher_models.*""",
    "the teacher's term joins each token's advantage, and so has the actor's loss": "distillation.distillation_loss.*",
    "it belongs to an option that is off": """
        algorithm.kl_ctrl.* algorithm.kl_penalty algorithm.pf_ppo.* algorithm.rollout_correction.rollout_rs_threshold
        algorithm.rollout_correction.loss_type ~.actor.policy_loss.* ~.actor.tau_* ~.rollout.multi_turn.*
        *.overlong_buffer.log *.overlong_buffer_cfg.log""",
    "the device and the Ray cluster are found as they are": "trainer.device trainer.ray_* ray_kwargs.*",
    "verl's profiler is not here; every phase is timed in metrics.jsonl": "global_profiler.* *.profiler.*",
}

_OFF = (None, False)
ONLY = {
    "algorithm.use_pf_ppo": (_OFF, "samples are not drawn again by weight"),
    "algorithm.rollout_correction.rollout_rs": (_OFF, "there is no rejection sampling"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": (_OFF, "importance weights are not normalised"),
    "algorithm.rollout_correction.bypass_mode": (_OFF, "old log-probabilities always come from the trainer"),
    "~.rollout.do_sample": ((True,), "training needs samples"),
    "~.rollout.ignore_eos": (_OFF, "a response ends at its end token"),
    "~.rollout.logprobs_mode": (("processed_logprobs",), "the log-probabilities must be those that were sampled from"),
    "~.rollout.agent.agent_loop_config_path": (_OFF, "write the loop as a function, and pass shardwise.agent.rollout"),
    "~.rollout.agent.custom_async_server.*": (_OFF, "the run's own generator answers every call"),
    "~.rollout.over_sample_rate": ((0,), "no request is abandoned"),
    "~.rollout.*_parallel_size": ((1,), "a replica of the generator has only tensor parallelism"),
    "~.actor.optim.optimizer": (("AdamW", "adam"), "the optimizer is AdamW"),
    "~.actor.optim.num_cycles": ((0.5,), "a cosine schedule falls once"),
    "~.actor.freeze_vision_tower": (_OFF, "the whole model is trained, or else LoRA adapters on its language model"),
    "~.actor.loss_scale_factor": (_OFF, "the loss is scaled by the longest response"),
    "~.model.*_path": (_OFF, "config, tokenizer and weights all come from actor_rollout_ref.model.path"),
    "~.model.exclude_modules": (
        (*_OFF, ".*visual.*"),  # a vision tower never gets adapters
        "name the modules to adapt in actor_rollout_ref.model.target_modules",
    ),
    "~.model.lora_adapter_path": (_OFF, "adapters start anew; merge those into the model first"),
    "~.model.custom_chat_template": (_OFF, "put it in a file, and pass shardwise.data.template=FILE"),
    "~.model.external_lib": (_OFF, "the model must be one that transformers implements"),
    "data.custom_cls.*": (_OFF, "prompts come from files; write your dataset out as parquet"),
    "data.*_max_samples": ((-1,), "all of a file is used; write out the part that you want"),
    "data.video_key": (("videos",), "prompts may have images, but no video"),
    "*sandbox_fusion.url": (_OFF, "call the sandbox from a reward function of your own"),
    "trainer.default_hdfs_dir": (_OFF, "checkpoints go to a folder"),
    "trainer.v1.trainer_mode": (("sync",), "for asynchronous training, pass shardwise.rollout.ahead=1"),
}

ONLY_ON_MEGATRON = {
    "@.moe_aux_loss_coeff @.moe_z_loss_coeff": ((None, 0), "a router has no loss of its own"),
    "@.moe_router_load_balancing_type": (("none",), "a router has no loss of its own"),
    "@.moe_router_bias_update_rate": ((0,), "a router's bias stays as the model has it"),
}
