"""The judge's key, which the driver reads from its environment and shows to nobody but the judge."""

import os

from shardwise.errors import InputError
from shardwise.rl.rewards.settings import JudgeSettings


def read(settings: JudgeSettings) -> str | None:
    """None if the usual variable is not set, as a server of one's own may ask for no key."""
    name = settings.key_variable
    key = os.environ.get(name, "").strip()
    if not key and name != JudgeSettings().key_variable:
        raise InputError("judge.key_variable names an environment variable that is not set")
    if not (key.isascii() and key.isprintable()):  # the HTTP client's own error would quote it
        raise InputError(f"the key in {name} has a line break, or another character that no key has")
    return key or None
