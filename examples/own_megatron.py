"""Your own Megatron Core loop: it starts from Hugging Face files, publishes each step, and resumes on any layout.

hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smollm2
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/own_megatron.py smollm2 --steps 3
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/own_megatron.py smollm2 --steps 6 --pp 2
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from transformers import AutoConfig

import shardwise

ROWS, LENGTH = 8, 16  # of each step's batch

parser = argparse.ArgumentParser()
parser.add_argument("model", help="the folder of a Llama model whose rotary embedding is not scaled")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--checkpoint", type=Path, default=Path("runs/own_megatron"))
parser.add_argument("--address", default="127.0.0.1:7700", help="where rank 0 listens for subscribers")
options = parser.parse_args()

if torch.accelerator.is_available():
    torch.accelerator.set_device_index(dist.get_node_local_rank())
dist.init_process_group()
parallel_state.initialize_model_parallel(options.tp, options.pp)
tensor_parallel.model_parallel_cuda_manual_seed(0)

hugging_face = AutoConfig.from_pretrained(options.model)
config = TransformerConfig(
    num_layers=hugging_face.num_hidden_layers,
    hidden_size=hugging_face.hidden_size,
    ffn_hidden_size=hugging_face.intermediate_size,
    num_attention_heads=hugging_face.num_attention_heads,
    num_query_groups=hugging_face.num_key_value_heads,
    kv_channels=hugging_face.head_dim,
    layernorm_epsilon=hugging_face.rms_norm_eps,
    normalization="RMSNorm",
    gated_linear_unit=True,
    activation_func=torch.nn.functional.silu,
    add_bias_linear=False,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    tensor_model_parallel_size=options.tp,
    pipeline_model_parallel_size=options.pp,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(normalization="RMSNorm"),
    vocab_size=-(-hugging_face.vocab_size // 128) * 128,
    max_sequence_length=LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
    share_embeddings_and_output_weights=hugging_face.tie_word_embeddings,
    position_embedding_type="rope",
    rotary_base=hugging_face.rope_parameters["rope_theta"],
).cuda()
buffers = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
model = DistributedDataParallel(config, buffers, Float16Module(config, gpt))
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4, bf16=True, use_distributed_optimizer=True), [model])

state, done = shardwise.MegatronModel(model, hugging_face), 0
if options.checkpoint.exists():
    done = shardwise.restore(options.checkpoint, model=state, optimizer=optimizer)["step"]
else:
    shardwise.load(state, options.model)


def forward_step(rows, model):
    row = next(rows).cuda()[None]
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    losses = model(row[:, :-1], torch.arange(LENGTH).cuda()[None], future, labels=row[:, 1:])
    return losses, lambda losses: (losses.mean(), {})


with shardwise.Publisher(state, options.address) as publisher:
    for step in range(done + 1, options.steps + 1):
        batch = torch.randint(
            hugging_face.vocab_size, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(step)
        )
        rows = batch.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(rows),
            model=model,
            num_microbatches=len(rows),
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        _, gradient_norm, _ = optimizer.step()
        publisher.push(step)
        shardwise.save(options.checkpoint, model=state, optimizer=optimizer, extra={"step": step})
        if dist.get_rank() == 0:
            print(f"step {step}: gradient norm {float(gradient_norm):.4f}")
dist.destroy_process_group()
