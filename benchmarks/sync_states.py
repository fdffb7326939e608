"""The states that the sync benchmark moves: bf16, cut by rows on two ranks, and wanted tensor-parallel on two."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard


def dense(hidden: int, inner: int, kv: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    layer = {"q": (hidden, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, hidden)}
    layer |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer |= {"norm1": (hidden,), "norm2": (hidden,)}
    shapes = {f"layers.{index}.{name}": shape for index in range(30) for name, shape in layer.items()}
    return {"embed": (vocabulary, hidden), **shapes, "norm": (hidden,)}


def experts(count: int, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    matrices = [("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))]
    return {f"experts.{index // 3}.{matrices[index % 3][0]}": matrices[index % 3][1] for index in range(count)}


def stacked_experts(layers: int, count: int, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    matrices = {"up_proj": (count, inner, hidden), "down_proj": (count, hidden, inner)}
    return {f"layers.{index}.experts.{name}": shape for index in range(layers) for name, shape in matrices.items()}


SHAPES = {
    "dense": dense(576, 1536, 192, 49152),  # SmolLM2-135M
    "dense x10": dense(1824, 4864, 608, 155648),
    "MoE": experts(20_000, 128, 52),
    "MoE, stacked": stacked_experts(100, 100, 128, 52),  # as many matrices, held as transformers holds them
}


def cut_dim(name: str, shape: tuple[int, ...]) -> int | None:
    if len(shape) == 3:
        return 2 if name.endswith("down_proj") else 1
    return None if len(shape) == 1 else 1 if name.endswith((".o", ".down")) else 0


def values(name: str, rank: int) -> float:
    """What a trainer rank's half of a tensor is filled with."""
    return float(sum(name.encode()) % 100 + 100 * rank)


def trainer_state(kind: str, mesh):
    """An FSDP2 module, or for the separate experts a dict of DTensors; and its local tensors."""
    if kind == "MoE":
        halves = {name: torch.empty(rows // 2, columns).bfloat16() for name, (rows, columns) in SHAPES[kind].items()}
        state = tensors = {name: DTensor.from_local(half, mesh, [Shard(0)]) for name, half in halves.items()}
    else:
        state = nn.Module()
        for name, shape in SHAPES[kind].items():
            *path, leaf = name.split(".")
            owner = state
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            owner.register_parameter(leaf, nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta")))
        tensors = dict(fully_shard(state, mesh=mesh).to_empty(device="cpu").named_parameters())
    local = {name: tensors[name]._local_tensor.detach() for name in SHAPES[kind]}
    for name, tensor in local.items():
        tensor.fill_(values(name, mesh.get_local_rank()))
    return state, local


def generator_state(kind: str, mesh):
    state = {}
    for name, shape in SHAPES[kind].items():
        dim = cut_dim(name, shape)
        local = torch.zeros([n // 2 if at == dim else n for at, n in enumerate(shape)], dtype=torch.bfloat16)
        state[name] = DTensor.from_local(local, mesh, [Replicate() if dim is None else Shard(dim)])
    return state, {name: tensor._local_tensor for name, tensor in state.items()}


def wanted_views(name: str, shape: tuple[int, ...], target: torch.Tensor, halves: list[torch.Tensor], rank: int):
    """Pairs of a part of a generator rank's tensor, and the part of the trainers' halves that fills it."""
    dim = cut_dim(name, shape)
    if dim == 0:
        return [(target, halves[rank])]
    sources = halves if dim is None else [half.chunk(2, dim)[rank] for half in halves]
    return list(zip(target.chunk(2), sources, strict=True))


def check_and_clear(kind: str, local: dict[str, torch.Tensor], rank: int) -> None:
    for name, tensor in local.items():
        top, bottom = (rank, rank) if cut_dim(name, SHAPES[kind][name]) == 0 else (0, 1)
        assert (tensor.view(-1)[0], tensor.view(-1)[-1]) == (values(name, top), values(name, bottom)), name
        tensor.zero_()
