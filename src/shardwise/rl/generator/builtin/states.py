"""The states of recurrent layers at fixed addresses, one for each row."""

from collections.abc import Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from shardwise.rl.generator.builtin.prefixes import Known
from shardwise.rl.model import convolution, delta_rule
from shardwise.rl.model.delta_net import DeltaInputs, DeltaShape, Recur
from shardwise.rl.model.recurrence import DeltaState, RowRecurrence, blank_state
from shardwise.rl.records.packing import Row


class RecurrentStates:
    """For a model's gated delta nets, which all have one shape. A `DeltaState` of a row is stacked by layer."""

    def __init__(self, shapes: Sequence[DeltaShape], rows: int, on: torch.device) -> None:
        (self._shape,), self._layers, self._on = set(shapes), len(shapes), on
        self.stacks = blank_state(self._shape, [self._layers, rows], on)
        self._kernels = convolution.uses_kernels(self._shape, on), delta_rule.uses_kernels(self._shape, on)

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    def move(self, row: int, into: int) -> None:
        for stack in self.stacks:
            stack[:, into].copy_(stack[:, row])

    def reading(
        self, row: Row, known: Sequence[Known], first: int, kept: Mapping[int, int]
    ) -> tuple[Recur, dict[int, DeltaState]]:
        """For one pass over a row that follows these starts. It fills the rows from `first` on with its lines' states.

        It also fills the returned copies: for each line in `kept`, with the state after so many of its tokens.
        """
        lines, layers = len(row.lines), count()
        last_tokens = {line: int(row.paths[line][length - 1]) for line, length in kept.items()}
        distinct = {token: line for line, token in last_tokens.items()}  # a group's samples share one copy
        copies = {token: blank_state(self._shape, [self._layers], self._on) for token in distinct}
        wanted = [*enumerate(map(len, row.paths)), *((line, kept[line]) for line in distinct.values())]
        recurrence = RowRecurrence(row, self._on, [each.length for each in known], wanted)
        earlier = [each.memory.state for each in known if each.memory.state]

        def recur(inputs: DeltaInputs) -> Tensor:
            layer = next(layers)
            output, found = recurrence.read(
                inputs, [DeltaState(tail[layer], matrix[layer]) for tail, matrix in earlier]
            )
            for stack, states, *of_copies in zip(self.stacks, found, *copies.values(), strict=True):
                stack[layer, first : first + lines] = states[:lines]
                for at, copy in enumerate(of_copies, lines):
                    copy[layer] = states[at]
            return output

        return recur, {line: copies[token] for line, token in last_tokens.items()}

    def stepping(self, in_use: Tensor) -> Recur:
        """For one step of the first rows. Where `in_use` is 0, the row's matrices stay as they are."""
        layers, (convolution_kernel, rule_kernel) = count(), self._kernels

        def recur(inputs: DeltaInputs) -> Tensor:
            layer = next(layers)
            tail, matrix = (stack[layer, : len(in_use)] for stack in self.stacks)
            mixed = inputs.query, inputs.key, inputs.value
            filters = torch.cat([each.flatten(0, 1) for each in inputs.filters])
            together = torch.cat([each.flatten(1) for each in mixed], 1)
            convolved = convolution.convolve_next(together, tail, filters, kernel=convolution_kernel)
            parts = zip(convolved.split(self._shape.channels, 1), mixed, strict=True)
            query, key, value = (part.unflatten(1, each.shape[2:]) for part, each in parts)
            decay, strength = (each[:, 0] * in_use[:, None] for each in (inputs.decay, inputs.strength))
            tokens = delta_rule.DeltaTokens(query, key, value, decay, strength)
            return delta_rule.scan_next(tokens, matrix, kernel=rule_kernel)[:, None]

        return recur


def bytes_a_row(shapes: Sequence[DeltaShape]) -> int:
    return sum(tensor.nbytes for shape in shapes for tensor in blank_state(shape, [], torch.device("meta")))
