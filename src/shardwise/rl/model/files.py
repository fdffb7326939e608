"""Find a model's files, and read what a run needs from them without touching the weights."""

from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import InputError
from shardwise.weights.checkpoint import hub, quantised

ADAPTER_CONFIG = "adapter_config.json"
_GENERATION_CONFIG = "generation_config.json"


class ModelFacts(NamedTuple):
    tokenizer: Any
    eos_ids: tuple[int, ...]
    vocabulary: int
    context: int | None
    placeholder_ids: tuple[int, ...]  # that stand for images
    vision: bool


def locate(path: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder, after downloading it if `path` is a hub name."""
    if revision and Path(path).is_dir():
        raise InputError(f"model.revision is for a model on the hub, and {path} is a folder")
    folder = Path(path) if Path(path).is_dir() else hub.download(path, revision, weights=weights)
    if not (folder / "config.json").is_file():
        hint = ": it holds only an adapter, so merge that into its base" if (folder / ADAPTER_CONFIG).exists() else ""
        raise InputError(f"model.path: {folder} has no config.json{hint}")
    return folder


def read_config(folder: Path, *, dequantise: bool = False) -> Any:
    """The config of the model that is trained, which is never quantised.

    With `dequantise` it is for `from_pretrained`, and asks transformers to dequantise the files itself.
    """
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a damaged file can raise anything
        if "trust_remote_code" in str(error):  # its advice does not apply here
            reason = f"transformers has no class for the model in {folder}"
            raise InputError(f"model.path: {reason}, and a run never runs a model's own code") from None
        raise InputError(f"model.path: cannot read the config in {folder}: {error}") from None
    if not has_vision(config) and config.model_type not in _names().MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(f"model.path: {folder} holds a {config.model_type} model, which is not a causal LM")
    quantised.refuse_other_methods(folder)
    for each in (config, config.get_text_config()):
        if (settings := vars(each).pop(quantised.CONFIG_KEY, None)) and dequantise:
            setattr(each, quantised.CONFIG_KEY, {**settings, "dequantize": True})
    return config


def has_vision(config: Any) -> bool:
    return (
        config.model_type in _names().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and hasattr(config, "vision_config")
        and not config.is_encoder_decoder
    )


def read_facts(folder: Path, context: int | None = None) -> ModelFacts:
    import transformers

    config = read_config(folder)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = read_generation_config(folder)
    except Exception as error:
        raise InputError(f"model.path: cannot read the tokenizer or generation config in {folder}: {error}") from None
    text = config.get_text_config()
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"model.path: {folder} has no tokenizer files")
    sources = [generation, tokenizer] if (folder / _GENERATION_CONFIG).exists() else [generation, text, tokenizer]
    named = [getattr(source, "eos_token_id", None) for source in sources]
    eos_ids = {each for ids in named if ids is not None for each in (ids if isinstance(ids, list) else [ids])}
    vocabulary = min(max(tokenizer.get_vocab().values()) + 1, text.vocab_size)
    placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
    banned = tuple(sorted(each for each in placeholders if each is not None and each < vocabulary))
    if context and (getattr(text, "rope_parameters", None) or {}).get("rope_type") not in ("default", "llama3"):
        raise InputError("model.context: this model's positions depend on its own max_position_embeddings")
    context = context or getattr(text, "max_position_embeddings", None)
    return ModelFacts(tokenizer, tuple(sorted(eos_ids)), vocabulary, context, banned, has_vision(config))


def read_generation_config(folder: Path) -> Any:
    """From its own file, or else from config.json, as `from_pretrained` does."""
    import transformers

    if (folder / _GENERATION_CONFIG).exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)


def _names() -> Any:
    from transformers.models.auto import modeling_auto

    return modeling_auto
