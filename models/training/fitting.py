"""The training loop that both models share: AdamW, averaged weights, early stopping and checkpoints."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from adloom.models.training.sharding import ProcessGroup, local, placed_like, whole
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.training import FitSettings

TensorBatch = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)
Seen = TypeVar("Seen", bound=nn.Module, contravariant=True)

MIN_STEPS = 100
WARM_UP_STEPS = 20
STEPS_BETWEEN_CHECKS = (5, 2000)  # twice an epoch, within these: a short log overfits in a few steps
PATIENCE = 3  # checks without a better validation score
MAX_GRADIENT_NORM = 5.0


class BatchSource(Protocol):
    """A source of shuffled training batches."""

    @property
    def rows(self) -> int: ...

    def batches(self, size: int, seed: int) -> Iterator[TensorBatch]:
        """Every row once, shuffled by the seed. Only the last batch may be short."""
        ...


class Objective(Protocol[Seen]):
    """A training objective: a loss, and a score on the validation rows."""

    def loss(self, network: Seen, batch: TensorBatch) -> Tensor: ...

    def score(self, network: Seen) -> float:
        """Quality on the validation rows; higher is better."""
        ...


class Fitter(Generic[Network]):
    """A training loop.

    `network` is left with the averaged weights that validated best. A copy takes the steps, sharded across
    the processes. All randomness follows from the seed and the step's number, so a resumed run ends with the
    same weights as one that was never stopped.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective[Network],
        examples: BatchSource,
        settings: FitSettings,
        seed: int,
        group: ProcessGroup,
    ) -> None:
        self._network, self._objective, self._examples = network.to(group.device).eval(), objective, examples
        self._settings, self._seed, self._group = settings, seed * 1_000_003, group
        self._learner = copy.deepcopy(network).train()
        group.shard(self._learner)
        self._weights: list[Tensor] = list(self._learner.parameters())
        self._table = [name for name, _ in network.named_parameters()].index("table")
        # Each list lies like the weights: sharded where they are.
        self._held = {
            "weight": [weight.detach() for weight in self._weights],
            "average": [weight.detach().clone() for weight in self._weights],
            "momentum": [torch.zeros_like(weight) for weight in self._weights],
            "variance": [torch.zeros_like(weight) for weight in self._weights],
        }
        self._best = [weight.detach().clone() for weight in network.parameters()]
        self._best_score = -math.inf
        self._stale = self.step = 0
        self._epoch_steps = math.ceil(examples.rows / settings.batch_size)
        self.steps = max(settings.epochs * self._epoch_steps, MIN_STEPS)

    def run(self, on_step: Callable[[], None], on_check: Callable[[], None]) -> None:
        fewest, most = STEPS_BETWEEN_CHECKS
        between = min(max(self._epoch_steps // 2, fewest), most)
        batches = self._batches()
        while self.step < self.steps and self._stale < PATIENCE:
            self.learn(next(batches))
            on_step()
            if self.step % between == 0 or self.step == self.steps:
                self._check()
                on_check()
        self._set_network(self._best)

    def learn(self, batch: TensorBatch) -> None:
        """One step on a whole batch, of which this process takes its part."""
        group, rows = self._group, len(next(iter(batch.values())))
        torch.manual_seed(self._seed + self.step)
        # A process with no row of a short batch must still join the collectives, with no weight.
        own = len(range(group.rank, rows, group.size))
        part = {
            name: values[group.rank % rows :: group.size].to(group.device) for name, values in batch.items()
        }
        loss = self._objective.loss(self._learner, part)
        (loss * (own * group.size / rows)).backward()
        group.reduce_and_clip(self._weights, MAX_GRADIENT_NORM)
        self._update()
        self._learner.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """All that resuming needs, unsharded, so that the number of processes may change."""
        lists = {name: [whole(tensor) for tensor in tensors] for name, tensors in self._held.items()}
        state = {
            f"{name}.{index}": tensor.cpu().contiguous()
            for name, tensors in (lists | {"best": self._best}).items()
            for index, tensor in enumerate(tensors)
        }
        return state | {
            "progress": torch.tensor([self.step, self._stale, self._best_score], dtype=torch.float64)
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensors in (self._held | {"best": self._best}).items():
            for index, tensor in enumerate(tensors):
                local(tensor).copy_(local(placed_like(tensor, state[f"{name}.{index}"])))
        step, stale, self._best_score = state["progress"].tolist()
        self.step, self._stale = int(step), int(stale)

    def _batches(self) -> Iterator[TensorBatch]:
        first, done = divmod(self.step, self._epoch_steps)
        epochs = (
            self._examples.batches(self._settings.batch_size, seed)
            for seed in itertools.count(self._seed + first)
        )
        return itertools.islice(itertools.chain.from_iterable(epochs), done, None)

    @torch.no_grad()
    def _update(self) -> None:
        # On local parts, sharded and replicated weights are alike and take one fused update. The
        # operator is called directly because torch.optim spends seconds importing the compiler.
        weights, averages, momenta, variances = ([local(t) for t in held] for held in self._held.values())
        gradients = [local(torch.zeros_like(w) if w.grad is None else w.grad) for w in self._weights]
        # A Gaussian prior on the embeddings, which holds rare ids near zero and lets frequent ones move.
        gradients[self._table].add_(weights[self._table], alpha=self._settings.id_prior / self._examples.rows)
        self.step += 1
        counts = [torch.tensor(float(self.step), device=self._group.device)] * len(weights)
        torch.ops.aten._fused_adamw_(
            weights, gradients, momenta, variances, [], counts, amsgrad=False, maximize=False,
            lr=self._settings.learning_rate * min(self.step / WARM_UP_STEPS, 1),
            beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=self._settings.weight_decay,
        )  # fmt: skip
        # Averaging over the latest fifth or so of the steps does the work of a decaying learning rate.
        torch._foreach_lerp_(averages, weights, 5 / (self.step + 4))

    def _check(self) -> None:
        self._set_network([whole(average) for average in self._held["average"]])
        with torch.no_grad():
            score = self._group.broadcast(self._objective.score(self._network))
        if not math.isfinite(score):
            name = type(self._network).__name__.removesuffix("Network").lower()
            raise AdloomError(f"the {name}'s training diverged; lower training.{name}.learning_rate.")
        self._stale += 1
        if score > self._best_score:
            self._best = [weight.detach().clone() for weight in self._network.parameters()]
            self._best_score, self._stale = score, 0

    @torch.no_grad()
    def _set_network(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self._network.parameters(), weights, strict=True):
            parameter.copy_(weight)
