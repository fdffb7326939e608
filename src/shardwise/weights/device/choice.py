"""Which accelerators there are, and which one a process takes."""

import logging
import os
from pathlib import Path
from types import ModuleType

import torch

from shardwise.errors import RunError

HOST = torch.device("cpu")
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
_DEVICE_FILES = Path("/dev")

log = logging.getLogger(__name__)


def kind() -> str:
    """`cuda`, `npu` or whichever accelerator this process can use; else `cpu`.

    Asking starts the accelerator's driver, which a forked child then cannot use. `count` does not.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def count() -> int:
    """How many accelerators the system lists for this build of torch. They may yet prove unusable."""
    return torch.accelerator.device_count()


def in_use() -> bool:
    """Whether this process has started its accelerator. Asking does not start it."""
    built_for = torch.accelerator.current_accelerator()
    return built_for is not None and bool(module_of(built_for).is_initialized())


def select(index: int) -> torch.device:
    """Make accelerator `index` this process's own, or take the CPU if there is none."""
    if kind() == "cpu":
        refuse_unusable_gpu()
        return HOST
    torch.accelerator.set_device_index(index)
    # cuDNN plans its attention anew for every shape, and ours change with every batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return current()


def current() -> torch.device:
    """This thread's accelerator, or the CPU."""
    return HOST if kind() == "cpu" else torch.device(kind(), torch.accelerator.current_device_index())


def refuse_unusable_gpu() -> None:
    """Called before falling back to the CPU. Raises if this process was given a GPU and torch cannot start it."""
    if not _has_visible_gpu():
        return
    if not torch.backends.cuda.is_built():
        log.warning("this machine has a GPU, but torch %s is built without CUDA, so it is not used", torch.__version__)
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise RunError(
            f"this machine has a GPU, but torch {torch.__version__} cannot use it: {error}\n"
            "Update the driver, or install a torch that is built for it. To take the CPU, set CUDA_VISIBLE_DEVICES="
        ) from None


def name_of(device: torch.device) -> str:
    """Such as `NVIDIA H100 80GB HBM3`."""
    return "the CPU" if device == HOST else str(module_of(device).get_device_name(device))


def make_deterministic() -> None:
    """From here on, torch takes kernels whose results repeat, and raises where it has none."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first product
    torch.use_deterministic_algorithms(True)
    # It would write to every new tensor, also to those whose pages must stay untouched.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def put_first(indices: list[int]) -> None:
    """For a program that takes the first accelerators. The others stay visible, so that their memory can be mapped.

    It must come before this process uses one.
    """
    built_for = torch.accelerator.current_accelerator()
    if built_for and (variable := _VISIBLE.get(built_for.type)) and (present := count()):
        names = os.environ[variable].split(",") if os.environ.get(variable) else list(map(str, range(present)))
        chosen = [names[index] for index in indices]
        others = [name for name in names if name not in chosen] if built_for.type == "cuda" else []
        os.environ[variable] = ",".join(chosen + others)


def module_of(device: torch.device) -> ModuleType:
    """Such as `torch.cuda`."""
    module: ModuleType = torch.get_device_module(device)
    return module


def _has_visible_gpu() -> bool:
    if os.environ.get(_VISIBLE["cuda"]) in ("", "-1"):
        return False
    if count():
        return True
    # A scheduler keeps a job from other jobs' GPUs by denying access to these files.
    return any(os.access(file, os.R_OK | os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
