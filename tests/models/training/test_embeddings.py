import pytest
import torch

from adloom.models.training.embeddings import RowAdagrad, averaging_rate
from adloom.models.training.metrics import Calibration
from adloom.models.training.objectives import DelayedObjective


@pytest.mark.parametrize(("sparse", "centred"), [(False, False), (True, False), (True, True)])
def test_rows_that_wait_end_as_if_every_step_had_visited_them(sparse, centred):
    random = torch.Generator().manual_seed(0)
    table = torch.randn(12, 3, generator=random)
    weights, average, squares, owed = table.clone(), table.clone(), torch.zeros(12), torch.zeros(12)
    centres = torch.randn(12, 3, generator=random) * centred
    optimiser = RowAdagrad(table, torch.zeros(12), centres if centred else None)
    for step in range(1, 40):
        rows, values = torch.randint(10, (1, 4), generator=random), torch.randn(4, 3, generator=random)
        gradient = torch.sparse_coo_tensor(rows, values, (12, 3), check_invariants=True)
        optimiser.step(gradient if sparse else gradient.to_dense(), step, 0.1, prior=0.5)
        owed += 0.5
        for row in rows.unique():
            own = gradient.to_dense()[row]
            squares[row] += own.square().mean()
            rate = 0.1 / squares[row].sqrt()
            away = weights[row] - rate * own - centres[row]
            weights[row], owed[row] = centres[row] + away / (1 + rate * owed[row]), 0
        average.lerp_(weights, averaging_rate(step))
        torch.testing.assert_close((table, optimiser.average(step)), (weights, average))


@pytest.mark.parametrize("found_at", [0, 1, 2, None])
def test_the_looks_at_a_click_teach_what_its_final_label_would(found_at):
    logit, pending = torch.tensor([-0.7], requires_grad=True), [1.0, 0.8, 0.3, 0.0]
    objective, none = DelayedObjective({}, Calibration()), torch.zeros(1)
    for look in range(3 if found_at is None else found_at + 1):
        columns = {"pending_then": pending[look], "pending_now": pending[look + 1], "is_new": 0.0}
        columns |= {"converted": float(look == found_at), "conversion_weight": 2.0}
        objective._total(none, logit, {name: torch.tensor([x]) for name, x in columns.items()}).backward()
    assert logit.grad.item() == pytest.approx(logit.sigmoid().item() - (found_at is not None))
