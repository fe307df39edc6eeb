"""The layers that both networks use, on a tape."""

import numpy as np
from torch import nn

from adloom.models.inputs.encoder import VECTOR_LIMIT, Scaler
from adloom.models.nn.layers import HistoryEmbedding, Mlp
from adloom.models.runtime.compiled.tape import Registers, Tape


def linear(tape: Tape, layer: nn.Linear, x: Registers) -> Registers:
    return tape.linear(x, layer.weight, layer.bias)


def mlp(tape: Tape, layers: Mlp, x: Registers) -> Registers:
    *hidden, last = layers.linears
    for layer in hidden:
        x = tape.linear(x, layer.weight, layer.bias, relu=True)
    return linear(tape, last, x)


def weighted_sum(tape: Tape, weights: Registers, items: Registers) -> Registers:
    """Of [..., n] and [..., n, d]."""
    return tape.products(weights[..., None, :], items.mT)[..., 0, :]


def scaled_inputs(tape: Tape, scaler: Scaler, of_candidate: bool = False) -> tuple[Registers, Registers]:
    """Takes a side's floats as inputs, and gives `Scaler.numbers` and `Scaler.vectors`."""
    numbers = tape.input(len(scaler.left), 1, of_candidate=of_candidate)
    vectors = tape.input(scaler.vector_width, of_candidate=of_candidate)
    code = np.concatenate([tape.ramp(numbers, scaler.left, scaler.slope, 0, 1), tape.missing(numbers)], 1)
    return (
        tape.add(code.ravel(), tape.constant(-scaler.centre)),
        tape.ramp(vectors, scaler.vector_mean, scaler.vector_scale, -VECTOR_LIMIT, VECTOR_LIMIT),
    )


def history_inputs(tape: Tape, history: HistoryEmbedding, dim: int) -> tuple[Registers, Registers, Registers]:
    """The part of `TapeInputs` that is a history's."""
    slots = history.slots
    return tape.input(slots, dim), tape.input(slots), tape.input(history.pool_lists.fields, dim)
