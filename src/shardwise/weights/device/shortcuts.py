"""A fast path is used only after it has given the plain path's result on this machine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Computation = Callable[[], Sequence[Tensor]]


def passes(name: str, fast: Computation, plain: Computation, tolerance: float) -> bool:
    """Whether each result of `fast` is that of `plain`, to `tolerance` of its norm. If not, the user is told."""
    expected = plain()
    try:
        pairs = zip(fast(), expected, strict=True)
        agrees = all(_is_close(found, wanted, tolerance) for found, wanted in pairs)
    except Exception as error:  # a compiler or a driver can raise anything
        give_up(name, error)
        return False
    if not agrees:
        give_up(name, "a trial gave other values")
    return agrees


def give_up(name: str, cause: Exception | str) -> None:
    """Tell the user that a fast path is off."""
    if isinstance(cause, Exception):
        first_line = str(cause).strip().partition("\n")[0]
        cause = f"{type(cause).__name__}: {first_line}"
    log.warning("going on without %s, which is slower: %s", name, cause)


@contextmanager
def differentiating() -> Iterator[None]:
    """Lets a trial take gradients wherever it is asked for, also within a layer whose activations are checkpointed."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def rounding(dtype: torch.dtype) -> float:
    """A tolerance for one operation in `dtype`: a few times what rounding does, and far less than a fault."""
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def random_tensors(shapes: Sequence[Sequence[int]], on: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Inputs for a trial, which leave the process's own random numbers alone."""
    stream = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=stream).to(dtype).to(on) for shape in shapes]


def _is_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    found, wanted = found.detach().float(), wanted.detach().float()
    return found.shape == wanted.shape and bool((found - wanted).norm() <= tolerance * wanted.norm())
