"""What `vllm serve` is told in `--model-loader-extra-config`, and the replies of its workers."""

from typing import Any, Literal

import msgspec

from shardwise.base.settings import Positive
from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.base.wire import Refusal
from shardwise.errors import InputError
from shardwise.weights import store
from shardwise.weights.transport import address as addresses

DRIVEN = {"driven": True}
"""In its place, when `shardwise train` says what to pull and when."""

DEQUANTISING = "dequantising_budget"
"""The only key in its place when the values are to come from the model's own, quantised files."""


class Following(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    address: str
    in_flight: Literal["finish", "abort", "continue"] = "finish"
    budget: int | str = DEFAULT_BUDGET
    transport: Literal["auto", "shm", "tcp", "nixl"] = "auto"
    timeout: Positive = 60.0
    delta: bool = False
    relay: bool = False


def read_following(extra: dict[str, Any]) -> Following | None:
    if extra == DRIVEN or DEQUANTISING in extra:
        return None
    try:
        following = msgspec.convert(extra, Following)
    except msgspec.ValidationError as error:
        raise InputError(f"--model-loader-extra-config: {error}") from None
    parse_budget(following.budget)
    if not store.is_url(following.address):
        addresses.secret_for(None, addresses.parse(following.address)[0])
        return following
    store.check_url(following.address, "address")
    if following.relay or following.transport != "auto":
        raise InputError("--model-loader-extra-config: with a URL for the address there is no relay and no transport")
    return following


def results_of(replies: list[dict[str, Any]]) -> list[Any]:
    for reply in replies:
        if "failure" in reply:
            raise Refusal(*reply["failure"]).error()
    return [reply["result"] for reply in replies]
