"""Find a model's files, and read what a run needs from them without touching the weights."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import InputError

COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")


class ModelFacts(NamedTuple):
    tokenizer: Any
    eos_ids: tuple[int, ...]
    vocabulary: int
    context: int | None
    placeholder_ids: tuple[int, ...]  # that stand for images
    vision: bool


def locate(path: str, patterns: Sequence[str] = (*COMPANIONS, "model*.safetensors")) -> Path:
    """The model's folder, after downloading it if `path` is a hub name."""
    if Path(path).is_dir():
        folder = Path(path)
    else:
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(path, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
        except Exception as error:  # the hub's errors have no common root
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"model.path: {path} is not a folder, nor can it be downloaded: {cause}") from None
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {folder} has no config.json")
    return folder


def companions(folder: Path) -> list[Path]:
    """Config, tokenizer, chat template and generation config: all that makes the weights this model."""
    found = {path for pattern in COMPANIONS for path in folder.glob(pattern)}
    return sorted(path for path in found if not path.name.endswith(".index.json"))


def copy_companions(folder: Path, into: Path) -> None:
    shutil.rmtree(into, ignore_errors=True)  # another model's template must not stay behind
    into.mkdir()
    for path in companions(folder):
        shutil.copyfile(path, into / path.name)


def read_config(folder: Path) -> Any:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"model.path: cannot read the config in {folder}: {error}") from None
    if not has_vision(config) and config.model_type not in _names().MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(f"model.path: {folder} holds a {config.model_type} model, which is not a causal LM")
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
        has_generation = (folder / "generation_config.json").exists()
        generation = transformers.GenerationConfig.from_pretrained(folder) if has_generation else None
    except Exception as error:
        raise InputError(f"model.path: cannot read the tokenizer or generation config in {folder}: {error}") from None
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.path: {folder} is quantised; train from the model's bf16 release")
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"model.path: {folder} has no tokenizer files")
    text = config.get_text_config()
    named = [getattr(source, "eos_token_id", None) for source in (generation or text, tokenizer)]
    eos_ids = {each for ids in named if ids is not None for each in (ids if isinstance(ids, list) else [ids])}
    vocabulary = min(max(tokenizer.get_vocab().values()) + 1, text.vocab_size)
    placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
    banned = tuple(sorted(each for each in placeholders if each is not None and each < vocabulary))
    if context and (getattr(text, "rope_parameters", None) or {}).get("rope_type") not in ("default", "llama3"):
        raise InputError("model.context: this model's positions depend on its own max_position_embeddings")
    context = context or getattr(text, "max_position_embeddings", None)
    return ModelFacts(tokenizer, tuple(sorted(eos_ids)), vocabulary, context, banned, has_vision(config))


def _names() -> Any:
    from transformers.models.auto import modeling_auto

    return modeling_auto
