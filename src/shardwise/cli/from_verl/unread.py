"""The keys that no translation has read: each has no effect here, or is refused."""

import logging
from collections import defaultdict
from difflib import get_close_matches
from fnmatch import fnmatchcase

from shardwise.cli.from_verl import keys
from shardwise.cli.from_verl.arguments import Arguments
from shardwise.errors import InputError

log = logging.getLogger(__name__)


def account_for_the_rest(given: Arguments, *, on_megatron: bool) -> None:
    """Log the keys that have no effect, by reason, and raise for any other."""
    no_effect = (keys.NO_EFFECT_ON_MEGATRON if on_megatron else keys.NO_EFFECT_ON_FSDP) | keys.NO_EFFECT
    only = keys.ONLY | keys.ONLY_ON_MEGATRON if on_megatron else keys.ONLY
    idle = defaultdict(list)
    for key in [key for key in given.values if key not in given.known]:
        value = given.values[key]
        if rule := next((rule for pattern, rule in only.items() if _matches(key, pattern)), None):
            allowed, cause = rule
            if value not in allowed:
                raise InputError(f"{key}={value} is refused: {cause}")
            idle["it is so anyway"].append(key)
        elif reason := next((why for why, patterns in no_effect.items() if _matches(key, patterns)), None):
            idle[reason].append(key)
        else:
            nearest = get_close_matches(key, given.known, 1, 0.85)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"{key} is refused: shardwise does not know it{hint}")
    for reason, names in idle.items():
        log.info("no effect, because %s: %s", reason, ", ".join(names))


def _matches(key: str, patterns: str) -> bool:
    """Whether it fits any of these, which spaces divide."""
    spelled_out = patterns.replace("~", keys.ALL).replace("@", f"{keys.ACTOR}.megatron.override_transformer_config")
    return any(fnmatchcase(key, pattern) for pattern in spelled_out.split())
