"""Tiny random-weight models, with a tokenizer of one token a character."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import WordLevel
from torch.distributed.fsdp import fully_shard

SPECIAL = ["<bos>", "<eos>", "<end>", "<unk>"]
LETTERS = string.ascii_lowercase + string.digits + " +=?:.\n"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}think{% endif %}{% endif %}"
)
_COMMON = {
    "vocab_size": len(SPECIAL) + len(LETTERS) + 6,  # ids beyond the tokenizer's, as real models have
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 32768,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8},
}
_WITH_A_SHARED_EXPERT = {
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
}
_SPECIFIC = {
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "first_k_dense_replace": 1},
        **{"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16},
        **{"n_group": 1, "topk_group": 1, "num_key_value_heads": 2, "head_dim": 8},
    },
    "ernie4_5_moe": {
        **{"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24, "moe_num_shared_experts": 1},
        **{"moe_layer_start_index": 1, "tie_word_embeddings": False},
    },
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "ssm_multipliers": [0.5, 2.0, 1.5, 0.7, 1.2],
    },
    "glm4_moe": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "first_k_dense_replace": 1},
        **{"n_group": 1, "topk_group": 1},
    },
    "bloom": {"num_key_value_heads": 2},
    "granite": {"logits_scaling": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {
        **{"sliding_window": 6, "final_logit_softcapping": 2.0},
        **{"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 24},
    },
    "gemma3_text": {
        **{"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 24}
    },
    "mistral": {"sliding_window": 6},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_WITH_A_SHARED_EXPERT},
    "qwen3_next": {**_DELTA_NET, **_WITH_A_SHARED_EXPERT},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "olmo_hybrid": {"num_hidden_layers": 4},
    "sarvam_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gpt2": {"max_position_embeddings": 512},
    "gpt_neox": {"num_key_value_heads": 2},
    "mamba": {"state_size": 4},
}


def available(*architectures):
    """Those that this version of transformers has; by default, of all that there are tiny models for."""
    return [name for name in architectures or _SPECIFIC if name in transformers.CONFIG_MAPPING]


def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *LETTERS])}
    core = Tokenizer(WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "extra_special_tokens": ["<end>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def config(architecture="llama", **changes):
    return transformers.AutoConfig.for_model(architecture, **{**_COMMON, **_SPECIFIC[architecture], **changes})


def build(architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return _made_telling(transformers.AutoModelForCausalLM.from_config(config(architecture, **changes))).eval()


@torch.no_grad()
def _made_telling(model):
    """Changes the initial values that would hide a fault."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.add_(0.1 * torch.randn_like(parameter))
        if name.endswith("linear_attn.A_log"):  # a state would fade within a token, which would hide a leak
            parameter.copy_(torch.linspace(-6, -1, len(parameter)))
        if name.endswith("linear_attn.conv1d.weight"):
            parameter.mul_(6)
    return model


def save_tiny(architecture, folder, **changes):
    model = build(architecture, **changes)
    model.generation_config.eos_token_id = [1, 2]
    model.save_pretrained(folder, max_shard_size="100KB" if architecture == "qwen3_moe" else "1GB")
    tokenizer().save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(path, changes):
    """Add or replace tensors in a safetensors file. None removes one."""
    tensors = {name: each.clone() for name, each in (load_file(path) | changes).items() if each is not None}
    save_file(tensors, path, {"format": "pt"})


def tensors_in(folder):
    return {name: each for path in folder.rglob("*.safetensors") for name, each in load_file(path).items()}


def save_with_own_head(folder):
    """A Llama whose config ties the head to the embedding, while its file has a head of its own."""
    save_tiny("llama", folder, tie_word_embeddings=False)
    edit_json(folder / "config.json", tie_word_embeddings=True)


def on_meta(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def shard(model, **options):
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, **options)
    return fully_shard(model, **options)


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 20)[None]).logits


VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}\n{% endfor %}a:"
)


def save_tiny_vision(folder):
    """Qwen2.5-VL."""
    words = tokenizer()
    words.add_tokens(VISION_TOKENS, special_tokens=True)
    words.chat_template = VISION_TEMPLATE
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
    settings = transformers.Qwen2_5_VLConfig(
        text_config={**_COMMON, "rope_parameters": rope},
        vision_config={**tower, "fullatt_block_indexes": [1], "window_size": 56, "initializer_range": 0.08},
        **dict(zip(names, words.convert_tokens_to_ids(VISION_TOKENS), strict=True)),
    )
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(settings).save_pretrained(folder)
    words.save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 140 * 140}
    processor |= {"image_mean": [0.5, 0.4, 0.4], "image_std": [0.3, 0.2, 0.3]}  # vLLM does not know the defaults
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def save_tiny_qwen3_5(folder):
    """With its vision tower. An image has from 4 to 25 tokens."""
    words = tokenizer()
    words.add_tokens(VISION_TOKENS, special_tokens=True)
    words.chat_template = VISION_TEMPLATE
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
    settings = transformers.Qwen3_5Config(
        text_config={**_COMMON, **_DELTA_NET, "rope_parameters": rope},
        vision_config={**tower, "patch_size": 14, "num_position_embeddings": 16, "initializer_range": 0.08},
        **dict(zip(names, words.convert_tokens_to_ids(VISION_TOKENS), strict=True)),
    )
    torch.manual_seed(0)
    _made_telling(transformers.Qwen3_5ForConditionalGeneration(settings)).save_pretrained(folder)
    words.save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 140 * 140}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def save_tiny_gemma3(folder):
    """With its vision tower. An image has 9 tokens, which is more than the window."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tokenizer()
    words.add_tokens(list(marks.values()), special_tokens=True)
    words.chat_template = VISION_TEMPLATE.replace("".join(VISION_TOKENS[at] for at in (0, 2, 1)), marks["boi_token"])
    tower = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    settings = transformers.Gemma3Config(
        text_config={**_COMMON, **_SPECIFIC["gemma3_text"]},
        vision_config={**tower, "image_size": 42, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{name}_index": words.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    model = _made_telling(transformers.Gemma3ForConditionalGeneration(settings))
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)  # it starts as 0
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", **marks)
    processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 42, "width": 42}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 9}))


WITH_VISION = {"qwen2_5_vl": save_tiny_vision, "qwen3_5": save_tiny_qwen3_5, "gemma3": save_tiny_gemma3}
