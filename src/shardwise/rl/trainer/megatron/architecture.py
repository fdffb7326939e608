"""A transformers model in the terms that Megatron builds one from. Whatever it would compute otherwise is refused."""

from typing import Any, NamedTuple

from shardwise.errors import InputError, listed
from shardwise.rl.trainer.settings import TrainerSettings

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_FIXED_FREQUENCIES = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length


class Experts(NamedTuple):
    number: int
    chosen: int  # for each token
    width: int
    renormalised: bool  # whether the chosen ones' weights are scaled to add up to 1
    layers: tuple[int, ...]  # those that have experts


class Architecture(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    padding_id: int | None  # transformers gives this row of the embedding no gradient from the input
    experts: Experts | None

    def check_divides(self, trainer: TrainerSettings) -> None:
        """Raise unless the model can be laid out so."""
        tp, ep, experts = trainer.tp, trainer.ep, self.experts
        if trainer.pp > self.layers:
            raise InputError(f"trainer.pp={trainer.pp} is more than the model's {self.layers} layers")
        if ep > 1 and not experts:
            raise InputError("trainer.ep needs a mixture of experts, and this model has none")
        if experts and experts.number % ep:
            raise InputError(f"trainer.ep={ep} does not divide the model's {experts.number} experts")
        split = {"attention heads": self.heads}
        if tp % self.kv_heads:
            split["key-value heads"] = self.kv_heads
        else:
            split["rows of query, key and value"] = (self.heads + 2 * self.kv_heads) * self.head_width
        if not experts or len(experts.layers) < self.layers:
            split["rows of an MLP"] = self.mlp_width
        if experts and ep == 1:
            split["rows of an expert"] = experts.width
        for what, size in split.items():
            if size % tp:
                raise InputError(f"trainer.tp={tp} does not divide the model's {size} {what}, as Megatron needs")


def read_architecture(model: Any, context: int | None) -> Architecture:
    """Of a model on the meta device, which has its files' ties. `context` is `model.context`."""
    config = model.config
    if config.model_type not in FAMILIES:
        raise InputError(
            f"trainer.backend=megatron takes {listed(FAMILIES)} models, and not {config.model_type}; fsdp does"
        )
    attention, embedding = model.model.layers[0].self_attn, model.get_input_embeddings()
    architecture = Architecture(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_width=attention.head_dim,
        vocabulary=config.vocab_size,
        context=context or config.max_position_embeddings,
        epsilon=config.rms_norm_eps,
        tied=embedding.weight is model.get_output_embeddings().weight,
        qkv_bias=attention.q_proj.bias is not None,
        qk_norm=hasattr(attention, "q_norm"),
        padding_id=embedding.padding_idx,
        experts=_experts_of(model),
    )
    if options := _unmapped_options(model, architecture):
        raise InputError(f"trainer.backend=megatron cannot compute a model with {listed(options)}; fsdp can")
    return architecture


def _experts_of(model: Any) -> Experts | None:
    stacks = {at: layer.mlp.experts for at, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")}
    if not stacks:
        return None
    number, _, width = next(iter(stacks.values())).down_proj.shape
    renormalised = model.config.model_type == "mixtral" or model.config.norm_topk_prob
    return Experts(number, model.config.num_experts_per_tok, width, renormalised, tuple(stacks))


def _unmapped_options(model: Any, architecture: Architecture) -> list[str]:
    """As config.json names them."""
    config, experts, rope = model.config, architecture.experts, model.config.rope_parameters
    biases = [name for name, _ in model.named_parameters() if name.endswith(".bias")]
    window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
    if config.model_type in ("qwen2", "qwen3") and "sliding_attention" not in config.layer_types:
        window = None
    found = {
        f"hidden_act={config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        "attention_bias": any(".o_proj." in name for name in biases),
        "mlp_bias": any(".mlp." in name for name in biases),
        f"sliding_window={window} (unless model.context is at most that)": window and window < architecture.context,
        f"rope_type={rope['rope_type']}": rope["rope_type"] not in _FIXED_FREQUENCIES,
        "partial_rotary_factor": 2 * len(model.model.rotary_emb.inv_freq) != architecture.head_width,
        "num_experts_per_tok=1": experts and experts.chosen == 1 and experts.renormalised,
    }
    return [option for option, is_set in found.items() if is_set]
