"""A caller's function that is shown each step's metrics, and may end the run."""

from collections.abc import Callable
from typing import Any

Callback = Callable[[dict[str, Any]], object]


class CallbackEndedRunError(Exception):
    """Leaves the loop between two steps. `failure` is what the callback raised, if it did not ask for this."""

    def __init__(self, failure: Exception | None = None) -> None:
        super().__init__()
        self.failure = failure


def show(callback: Callback, metrics: dict[str, Any]) -> None:
    """Only a truth value can end the run, so what a logging call happens to return does not."""
    try:
        answer = callback(metrics)
    except Exception as error:
        raise CallbackEndedRunError(error) from None
    is_truth_value = isinstance(answer, bool) or str(getattr(answer, "dtype", "")).endswith("bool")
    if is_truth_value and answer:
        raise CallbackEndedRunError
