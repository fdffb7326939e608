"""The faults of a config's rewards that show without loading any."""

import re
from collections import Counter
from urllib.parse import parse_qsl, urlsplit

from shardwise.base import extras
from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.rewards import judge_key, verl
from shardwise.rl.rewards.builtin import BUILT_IN
from shardwise.rl.rewards.settings import JUDGE, MODEL_PREFIX, JudgeSettings, is_function

NAMES = (*BUILT_IN, verl.NAME, JUDGE)
_SECRET_PARAMETER = re.compile("key|token|secret|password|sig", re.IGNORECASE)
_SET_BY_THE_RUN = ("model", "messages", "stream", "n")


def check_settings(config: Config) -> None:
    """What needs no file and no package."""
    rewards, weights = config.rewards, config.scoring.weights
    if twice := [name for name, count in Counter(rewards).items() if count > 1]:
        raise InputError(f"reward names {twice[0]} twice; scoring.weights can make it count for more")
    if MODEL_PREFIX in rewards:
        raise InputError(f"reward: {MODEL_PREFIX} needs a folder or a name on the hub after it")
    may_be_a_list = len(rewards) == 1 and is_function(rewards[0]) and rewards[0] not in NAMES
    if weights and len(weights) != len(rewards) and not may_be_a_list:
        raise InputError(f"scoring.weights has {len(weights)} numbers, and reward names {len(rewards)}")
    missing = [f"judge.{key}" for key in ("url", "model") if not getattr(config.judge, key)]
    if JUDGE in rewards and missing:
        raise InputError(f"reward=judge needs {' and '.join(missing)}")
    _check_judge(config.judge)


def check_surroundings(config: Config) -> None:
    """That the judge has its key, and that the extras are installed."""
    rewards = config.rewards
    if config.scoring.kwargs and all(each in BUILT_IN or not is_function(each) for each in rewards):
        raise InputError(f"scoring.kwargs: the reward {', '.join(rewards)} takes no arguments")
    if "math_verify" in rewards:
        extras.require("math_verify", "math", "reward=math_verify")
    if JUDGE in rewards:
        judge_key.read(config.judge)


def _check_judge(judge: JudgeSettings) -> None:
    """No message here repeats the value, which may hold a key."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.key_variable):
        raise InputError("judge.key_variable is the name of an environment variable, in capitals, and not the key")
    if taken := [name for name in _SET_BY_THE_RUN if name in judge.options]:
        raise InputError(f"judge.options cannot set {taken[0]}")
    if judge.url is None:
        return
    try:
        url = urlsplit(judge.url)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and judge.url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("judge.url must be an address such as http://localhost:8000/v1")
    if "@" in url.netloc or any(_SECRET_PARAMETER.search(name) for name, _ in parse_qsl(url.query)):
        raise InputError(
            f"judge.url is written to the run folder, so it cannot hold a key or a password; set {judge.key_variable}"
        )
