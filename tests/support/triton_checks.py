"""What can be checked of the Triton kernels without a GPU: `python -m tests.support.triton_checks PART`."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardwise.rl.algorithms import scores
from shardwise.rl.generator.builtin.slots import Heads, has_kernel
from shardwise.weights.device import kernels, triton_programs

CPU = torch.device("cpu")
_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.int8: "*i8"}
_SHARED_MEMORY = 99 << 10  # of a block, on the smallest device that gets the kernels


def interpret():
    """The trials that a run makes at its start. The interpreter has no bf16."""
    with mock.patch.object(kernels, "available", lambda on: True):
        for dtype in (torch.float32, torch.float16):
            assert scores.can_fuse(CPU, dtype)
            assert has_kernel([Heads(12, 2, 128, 128, dtype), Heads(2, 2, 24, 20, dtype)], CPU)
        assert has_kernel([Heads(4, 2, 16, 16, dtype, 70, 2.0), Heads(4, 2, 16, 16, dtype, 5, None, True)], CPU)

    logits = torch.tensor([[0.0, -torch.inf, 0.0, torch.nan], [0.0, torch.nan, 0.0, 0.0]], requires_grad=True)
    logprobs, entropies = scores.score(logits, torch.tensor([0, 0]), scores.Distribution(1.0, 3, ()), fused=True)
    torch.testing.assert_close(logprobs, torch.tensor([0.5, torch.nan]).log(), equal_nan=True)
    assert torch.autograd.grad(logprobs[0] + entropies[0], logits)[0][0].tolist() == [0.5, 0, -0.5, 0]


class _Compiling:
    """In place of a kernel: a launch compiles it for these arguments."""

    def __init__(self, name):
        self._function = getattr(triton_programs, name)

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *arguments, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        kinds = [
            _POINTERS[each.dtype] if torch.is_tensor(each) else "fp32" if isinstance(each, float) else "i32"
            for each in arguments
        ]
        signature = dict(zip(self._function.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(arguments) if torch.is_tensor(each)}
        source = ASTSource(self._function, signature, constants, aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        assert compiled.metadata.shared <= _SHARED_MEMORY


def compile_for_an_h100():
    names = ("attend_to_part", "join_parts", "summarise_logits", "gradient_of_logits")
    with mock.patch.multiple(triton_programs, **{name: _Compiling(name) for name in names}):
        for heads, width, dtype in ((12, 128, torch.bfloat16), (4, 256, torch.float32)):
            query = torch.zeros(3, heads, 1, width, dtype=dtype)
            new, held = (torch.zeros(3, 2, tokens, width, dtype=dtype) for tokens in (1, 9))
            kernels.attend_to_slots(query, new, new, held, held, torch.zeros(3, dtype=torch.int64), None)
        kernels.attend_to_slots(
            query, new, new, held, held, torch.zeros(3, dtype=torch.int64), None, 4, 50.0, torch.zeros(heads)
        )
        logits = torch.zeros(2, 151_936, dtype=torch.bfloat16, requires_grad=True)
        targets = torch.zeros(2, dtype=torch.int64)
        sum(scores.score(logits, targets, scores.Distribution(1.0, 151_665, ()), fused=True)).sum().backward()


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_an_h100}[sys.argv[1]]()
