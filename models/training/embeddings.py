"""The optimiser of an embedding table, whose step costs only as much as the rows that a batch used."""

import torch
from torch import Tensor

from adloom.models.training.sharding import local, placed_like

AVERAGING = 3  # the average is of the latest third or so of the steps


class RowAdagrad:
    """Adagrad with one accumulator a row, a Gaussian prior, and a running average.

    A row that a step does not use stands still, so its share of the prior and of the average can wait.
    """

    def __init__(self, table: Tensor, squares: Tensor, centres: Tensor | None = None) -> None:
        table = table.detach()
        self._centres = None if centres is None else local(placed_like(table, centres))
        # Each lies like the table: sharded if it is.
        self.held = {
            "weight": table,
            "average": table.clone(),
            "squares": placed_like(table, squares[:, None]),
            "used_at": placed_like(table, torch.zeros(len(table), 1, dtype=torch.int64)),
        }

    def step(self, gradient: Tensor, step: int, learning_rate: float, prior: float) -> None:
        """`prior` is the precision for one step's mean loss."""
        table, average, squares, used_at = map(local, self.held.values())
        rows, gradient = _used(local(gradient))
        weights, since = table.index_select(0, rows), used_at[rows]
        sums = squares[rows] + gradient.square().mean(1, keepdim=True)
        rates = learning_rate / (sums.sqrt() + 1e-6)
        moved, pull = weights.addcmul(gradient, rates, value=-1), rates * prior * (step - since)
        if self._centres is not None:
            moved.addcmul_(self._centres.index_select(0, rows), pull)
        moved /= 1 + pull
        waited = weights.lerp_(average.index_select(0, rows), _kept(since, step - 1))
        average.index_copy_(0, rows, waited.lerp_(moved, averaging_rate(step)))
        table.index_copy_(0, rows, moved)
        squares[rows], used_at[rows] = sums, step

    def average(self, step: int) -> Tensor:
        """The average of every row, up to this step."""
        average = self.held["weight"].clone()
        local(average).lerp_(local(self.held["average"]), _kept(local(self.held["used_at"]), step))
        return average


def averaging_rate(step: int) -> float:
    return AVERAGING / (step + AVERAGING - 1)


def _kept(since: Tensor, step: int) -> Tensor:
    """The product of 1 - `averaging_rate` over the steps after `since`, which telescopes."""
    terms = torch.arange(AVERAGING, device=since.device)
    return ((since + terms) / (step + terms).clamp(min=1)).prod(1, keepdim=True)


def _used(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The rows with a gradient, and theirs."""
    if gradient.is_sparse:
        rows, places = gradient._indices()[0].unique(return_inverse=True)
        values = gradient._values()
        gradient = values.new_zeros((len(rows), values.shape[1])).index_add_(0, places, values)
    else:
        rows = torch.arange(len(gradient), device=gradient.device)
    used = gradient.abs().amax(1).nonzero().squeeze(1)
    return rows[used], gradient.index_select(0, used)
