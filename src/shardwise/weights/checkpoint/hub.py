"""Download a model from the Hugging Face hub: every file from one commit, and only the weights that are read."""

import glob
import logging
from collections.abc import Sequence
from pathlib import Path

from shardwise.errors import InputError
from shardwise.weights.checkpoint.assets import COMPANIONS, EXTRA_TEMPLATES
from shardwise.weights.checkpoint.safetensors import weight_files

_FOR_EXPORT = ("*.md", "*.txt", "*.py", "LICENSE*", "LICENCE*", "NOTICE*", ".gitattributes")

log = logging.getLogger(__name__)


def download(name: str, revision: str | None, *, weights: bool) -> Path:
    """The folder in the hub's cache. Its name is the commit."""
    from huggingface_hub import is_offline_mode

    folder = _fetch(name, revision, (*COMPANIONS, "model*.safetensors") if weights else COMPANIONS)
    commit = folder.name
    named = [glob.escape(str(path.relative_to(folder))) for path in weight_files(folder)] if weights else []
    _fetch(name, commit, (EXTRA_TEMPLATES, *named), nested=True)
    if weights and not is_offline_mode():
        try:
            _fetch(name, commit, _FOR_EXPORT)
        except InputError as error:
            log.warning("an export may lack the model's card, licence and code: %s", error)
    return folder


def cached(name: str, revision: str | None) -> Path | None:
    """The model's folder, if it is in the cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:  # it was a folder, which has gone
        return None
    return Path(found).parent if isinstance(found, str) else None


def _fetch(name: str, revision: str | None, patterns: Sequence[str], *, nested: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["config.json", *patterns]  # the hub warns if nothing matches
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns=None if nested else ["*/*"]
        )
    except Exception as error:  # the hub's errors have no common root
        reason = " ".join(str(error).split())  # the first line has only the status code
        version = f" at revision {revision}" if revision else ""
        raise InputError(f"model.path: {name} is not a folder, nor can it be downloaded{version}: {reason}") from None
    return Path(folder)
