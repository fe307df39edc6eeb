"""The training loop that both models share: averaged weights, early stopping and checkpoints."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

import msgspec
import torch
from torch import Tensor

from adloom.models.nn.layers import EmbeddingNetwork, FieldPool
from adloom.models.training.embeddings import RowAdagrad, averaging_rate
from adloom.models.training.sharding import ProcessGroup, local, placed_like, whole
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.training import FitSettings

TensorBatch = dict[str, Tensor]
Network = TypeVar("Network", bound=EmbeddingNetwork)
Seen = TypeVar("Seen", bound=EmbeddingNetwork, contravariant=True)

MIN_STEPS = 100
WARM_UP_STEPS = 20
STEPS_BETWEEN_CHECKS = (5, 2000)  # twice an epoch, within these: a short log overfits in a few steps
PATIENCE = 3  # checks without a gain
MIN_GAIN = 3e-4  # of the loss
MAX_GRADIENT_NORM = 5.0


class BatchSource(Protocol):
    """A source of shuffled training batches."""

    @property
    def rows(self) -> int: ...

    def batches(self, size: int, seed: int) -> Iterator[TensorBatch]:
        """Every row once, shuffled by the seed. Only the last batch may be short."""
        ...


class Objective(Protocol[Seen]):
    """A training objective."""

    def loss(self, network: Seen, batch: TensorBatch) -> Tensor: ...

    def validation_loss(self, network: Seen) -> float: ...


class Curve(msgspec.Struct, frozen=True):
    """The validation loss at each check. `cut_short` says that it still fell at the limit of epochs."""

    epochs: list[float]
    losses: list[float]
    cut_short: bool


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Weights that decay end among them, where a CPU is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Fitter(Generic[Network]):
    """A training loop: Adagrad for the embedding table, and AdamW for the rest.

    A copy of `network` takes the steps, sharded across the processes. All randomness follows from the seed
    and the step's number, so a resumed run ends with the same weights as one that was never stopped.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective[Network],
        examples: BatchSource,
        settings: FitSettings,
        seed: int,
        group: ProcessGroup,
        rows_seen: int = 0,
    ) -> None:
        """`rows_seen` are those that the prior is weighed against, if they are not just the examples."""
        self._network, self._objective, self._examples = network.to(group.device).eval(), objective, examples
        self._settings, self._seed, self._group = settings, seed * 1_000_003, group
        self._learner = copy.deepcopy(network).train()
        for pool in self._learner.modules():
            if isinstance(pool, FieldPool):
                pool.sparse = group.size == 1  # the collectives take only dense gradients
        group.shard(self._learner)
        self._table = self._learner.table
        self._rows = RowAdagrad(self._table, network.squares, network.centres)
        self._dense = _dense_weights(self._learner)
        # Each list lies like the weights: sharded where they are.
        self._held = {
            "weight": [weight.detach() for weight in self._dense],
            "average": [weight.detach().clone() for weight in self._dense],
            "momentum": [torch.zeros_like(weight) for weight in self._dense],
            "variance": [torch.zeros_like(weight) for weight in self._dense],
        }
        self._best = [tensor.clone() for tensor in _learnt(network)]
        self._checks: list[tuple[int, float]] = []
        self.step, self._warm_up = 0, WARM_UP_STEPS
        self._epoch_steps = math.ceil(examples.rows / settings.batch_size)
        self._most_steps = max(settings.epochs * self._epoch_steps, MIN_STEPS)
        self._between = min(max(self._epoch_steps // 2, STEPS_BETWEEN_CHECKS[0]), STEPS_BETWEEN_CHECKS[1])
        self._rows_seen = rows_seen or examples.rows

    @property
    def steps(self) -> int:
        """The step at which it stops, unless it gains before then."""
        patient = (len(self._checks) - self._stale + PATIENCE) * self._between
        return min(max(patient, MIN_STEPS), self._most_steps)

    @property
    def curve(self) -> Curve:
        epochs = [round(step / self._epoch_steps, 2) for step, _ in self._checks]
        is_cut_short = self.step == self._most_steps and self._stale < 2  # the last check may be a step apart
        return Curve(epochs, [loss for _, loss in self._checks], is_cut_short)

    def run(self, on_step: Callable[[], None], on_check: Callable[[], None]) -> None:
        """Leave the network with the averaged weights that validated best."""
        batches = self._batches()
        while self.step < self.steps:
            self.learn(next(batches))
            on_step()
            if self.step % self._between == 0 or self.step == self.steps:
                self._check()
                on_check()
        self._set_network(self._best)

    def run_once(self, batch_size: int) -> None:
        """Leave the network with its averaged weights after one pass, with no validation.

        A row weighs as it would in a full batch, since Adagrad's sums are from such batches.
        """
        self._warm_up = 3
        for batch in self._examples.batches(batch_size, self._seed):
            self.learn(batch, len(batch["clicked"]) / self._settings.batch_size)
        self._set_network(self._averages())

    @_without_denormals()
    def learn(self, batch: TensorBatch, weight: float = 1) -> None:
        """One step on a whole batch, of which this process takes its part."""
        group, rows = self._group, len(next(iter(batch.values())))
        torch.manual_seed(self._seed + self.step)
        # A process with no row of a short batch must still join the collectives, with no weight.
        own = len(range(group.rank, rows, group.size))
        part = {
            name: values[group.rank % rows :: group.size].to(group.device) for name, values in batch.items()
        }
        loss = self._objective.loss(self._learner, part)
        (loss * (weight * own * group.size / rows)).backward()
        group.reduce_and_clip(self._dense, MAX_GRADIENT_NORM, unclipped=self._table)
        self._update(weight)
        self._learner.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """All that resuming needs, unsharded, so that the number of processes may change."""
        state = {name: whole(tensor).cpu().contiguous() for name, tensor in self._tensors().items()}
        checks = torch.tensor(self._checks, dtype=torch.float64)
        return state | {"step": torch.tensor(self.step), "checks": checks}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            local(tensor).copy_(local(placed_like(tensor, state[name])))
        self.step = int(state["step"])
        self._checks = [(int(step), loss) for step, loss in state["checks"].tolist()]

    @property
    def _stale(self) -> int:
        """The checks since the last gain."""
        mark, stale = math.inf, 0
        for _, loss in self._checks:
            mark, stale = (loss, 0) if loss < mark * (1 - MIN_GAIN) else (mark, stale + 1)
        return stale

    def _tensors(self) -> dict[str, Tensor]:
        lists = self._held | {"best": self._best}
        dense = {f"{name}.{index}": each for name, held in lists.items() for index, each in enumerate(held)}
        return dense | {f"table.{name}": tensor for name, tensor in self._rows.held.items()}

    def _batches(self) -> Iterator[TensorBatch]:
        first, done = divmod(self.step, self._epoch_steps)
        epochs = (
            self._examples.batches(self._settings.batch_size, seed)
            for seed in itertools.count(self._seed + first)
        )
        return itertools.islice(itertools.chain.from_iterable(epochs), done, None)

    @torch.no_grad()
    def _update(self, weight: float) -> None:
        settings, self.step = self._settings, self.step + 1
        warmth = min(self.step / self._warm_up, 1)
        if self._table.grad is not None:
            prior = weight * settings.id_prior / self._rows_seen
            self._rows.step(self._table.grad, self.step, settings.id_learning_rate * warmth, prior)
        # On local parts, sharded and replicated weights are alike and take one fused update. The
        # operator is called directly because torch.optim spends seconds importing the compiler.
        weights, averages, momenta, variances = ([local(t) for t in held] for held in self._held.values())
        gradients = [local(torch.zeros_like(w) if w.grad is None else w.grad) for w in self._dense]
        counts = [torch.tensor(float(self.step), device=self._group.device)] * len(weights)
        torch.ops.aten._fused_adamw_(
            weights, gradients, momenta, variances, [], counts, amsgrad=False, maximize=False,
            lr=settings.learning_rate * warmth, beta1=0.9, beta2=0.99, eps=1e-8,
            weight_decay=settings.weight_decay,
        )  # fmt: skip
        # Averaging does the work of a decaying learning rate.
        torch._foreach_lerp_(averages, weights, averaging_rate(self.step))

    def _averages(self) -> list[Tensor]:
        """As `_learnt` orders them."""
        table, squares = whole(self._rows.average(self.step)), whole(self._rows.held["squares"])[:, 0]
        return [table, squares, *map(whole, self._held["average"]), *_statistics(self._learner)]

    def _check(self) -> None:
        self._set_network(self._averages())
        with torch.no_grad():
            loss = self._group.broadcast(self._objective.validation_loss(self._network))
        if not math.isfinite(loss):
            name = self._network.kind
            raise AdloomError(f"the {name}'s training diverged; lower training.{name}.learning_rate.")
        if all(loss < earlier for _, earlier in self._checks):
            self._best = [tensor.clone() for tensor in _learnt(self._network)]
        self._checks.append((self.step, loss))

    def _set_network(self, tensors: list[Tensor]) -> None:
        for held, tensor in zip(_learnt(self._network), tensors, strict=True):
            held.copy_(tensor)


def _dense_weights(network: EmbeddingNetwork) -> list[Tensor]:
    return [weight for name, weight in network.named_parameters() if name != "table" and weight.requires_grad]


def _statistics(network: EmbeddingNetwork) -> list[Tensor]:
    """The buffers that a user's module keeps as it learns, such as batch normalisation's."""
    return [buffer for name, buffer in network.named_buffers() if name.startswith("own.")]


def _learnt(network: EmbeddingNetwork) -> list[Tensor]:
    tensors = network.table, network.squares, *_dense_weights(network), *_statistics(network)
    return [tensor.detach() for tensor in tensors]
