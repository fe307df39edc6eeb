"""Structured pruning: whole hidden units are removed, so the matrices really shrink."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from adloom.models.nn.ranker import RankerNetwork

_LANES = 16  # widths stay multiples of a vector register


@torch.no_grad()
def prune(ranker: RankerNetwork, share: float, run: Callable[[], object]) -> bool:
    """Cut that share of the hidden units in the blocks and the heads, and say whether any were left to cut.

    The units kept are those that best explain the next layer's output on the rows that `run` passes through,
    picked greedily. That layer is then refitted to them by least squares, so it takes over the others' work.
    """
    settings, cut = ranker.settings, False
    mlps = [(layer.request.fm, settings.request_hidden) for layer in ranker.stack]
    mlps += [(layer.candidate.fm, settings.hidden) for layer in ranker.stack]
    for mlp, width in [*mlps, (ranker.heads, settings.hidden)]:
        keep = max(round(width * (1 - share) / _LANES), 1) * _LANES
        for before, after in zip(mlp.linears, mlp.linears[1:], strict=False):
            if after.in_features <= keep:
                continue
            gram, cut = _input_gram(after, run), True
            target = gram @ after.weight.double().T
            kept = _pick(gram, target, keep)
            _set(before, before.weight[kept], None if before.bias is None else before.bias[kept])
            _set(after, torch.linalg.solve(gram[kept][:, kept], target[kept]).T.float(), after.bias)
    return cut


def resize_to(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give it the shapes of stored weights, which may have been pruned, and may have centres."""
    if "centres" in weights:
        network.register_buffer("centres", torch.empty_like(weights["centres"]))
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear) and module.weight.shape != weights[f"{name}.weight"].shape:
            _set(module, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _input_gram(linear: nn.Linear, run: Callable[[], object]) -> Tensor:
    gram = linear.weight.new_zeros((linear.in_features, linear.in_features), dtype=torch.float64)

    def add(_: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        gram.add_(rows.T @ rows)

    with linear.register_forward_pre_hook(add):
        run()
    gram.diagonal().add_(1e-5 * gram.diagonal().mean() + 1e-9)  # units that never fire make it singular
    return gram


def _pick(gram: Tensor, target: Tensor, count: int) -> list[int]:
    """Forward selection: take the unit that explains most of what is left, and project it out."""
    picked: list[int] = []
    for _ in range(count):
        gain = target.square().sum(1) / gram.diagonal().clamp(min=1e-12)
        gain[picked] = -1
        unit = int(gain.argmax())
        picked.append(unit)
        overlap = (gram[unit] / gram[unit, unit]).unsqueeze(1)
        gram, target = gram - overlap * gram[unit], target - overlap * target[unit]
    return sorted(picked)


def _set(linear: nn.Linear, weight: Tensor, bias: Tensor | None) -> None:
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight.detach().contiguous().clone())
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach().clone())
