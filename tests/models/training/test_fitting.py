import subprocess
import sys
from pathlib import Path

import pytest
import torch

from adloom.models.nn.ranker import RankerNetwork
from adloom.models.training.fitting import Fitter
from adloom.models.training.objectives import RankingObjective
from adloom.models.training.sharding import ProcessGroup, join_process_group
from adloom.offline.training import shards
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.training import RankerSettings
from adloom.streams.local.processes import free_port

SMALL = RankerSettings(
    dim=4, tokens=4, rank=2, hidden=16, layers=1, batch_size=64, epochs=1, learning_rate=0.01
)


def stored(folder, batch, wanted=None):
    examples = shards.Shards(folder / "shards")
    examples.add(batch, torch.ones(len(batch["clicked"]), dtype=torch.bool) if wanted is None else wanted)
    return examples


def fitter(encoder, batch, examples, settings=SMALL, keep_negatives=1):
    torch.manual_seed(0)
    ranker = RankerNetwork(encoder, settings)
    return ranker, Fitter(
        ranker, RankingObjective(batch, keep_negatives), examples, settings, 0, ProcessGroup()
    )


def nothing():
    pass


def test_a_resumed_run_ends_with_the_same_bits(encoder, batch, tmp_path):
    examples, states = stored(tmp_path, batch), []
    whole, first = fitter(encoder, batch, examples)
    first.run(nothing, lambda: states.append({name: t.clone() for name, t in first.state().items()}))
    resumed, second = fitter(encoder, batch, examples)
    second.restore(states[2])
    assert second.step == 15
    second.run(nothing, nothing)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert RankingObjective(batch, 1).validation_loss(whole) < 0.2


def test_down_sampling_is_corrected_before_any_calibration(encoder, batch, tmp_path):
    random = torch.Generator().manual_seed(0)
    rows = {name: values[:1].expand(20_000, *values.shape[1:]) for name, values in batch.items()}
    rows |= {"clicked": (torch.rand(20_000, generator=random) < 0.1).float()}
    kept = (rows["clicked"] > 0) | (torch.rand(20_000, generator=random) < 0.1)
    validation = {name: values[:1000] for name, values in rows.items()}
    ranker, fitting = fitter(encoder, validation, stored(tmp_path, rows, kept), keep_negatives=0.1)
    fitting.run(nothing, nothing)
    logit = RankingObjective(validation, 1).logits(ranker)[0, 0] + ranker.position_effect[1]
    assert logit.sigmoid().item() == pytest.approx(0.1, abs=0.03)


def test_divergence_is_an_error_that_names_the_setting(encoder, batch, tmp_path):
    _, fitting = fitter(
        encoder, batch, stored(tmp_path, batch), SMALL.model_copy(update={"learning_rate": 1e30})
    )
    with pytest.raises(AdloomError, match=r"training\.ranker\.learning_rate"):
        fitting.run(nothing, nothing)


def test_torchrun_on_several_machines_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(AdloomError, match="one machine"), join_process_group("cpu", 0):
        pass


def test_shards_give_every_row_once_through_a_small_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 50)
    monkeypatch.setattr(shards, "BUFFER_BYTES", 1000)
    examples = stored(tmp_path, {"clicked": torch.arange(1003)})
    batches = [batch["clicked"] for batch in examples.batches(64, seed=1)]
    assert list(map(len, batches)) == [64] * 15 + [43]
    assert torch.cat(batches).sort().values.tolist() == list(range(1003))
    assert not torch.equal(next(examples.batches(64, seed=2))["clicked"], batches[0])


def test_two_processes_reach_the_weights_of_one(encoder, batch, tmp_path):
    settings = SMALL.model_copy(update={"layers": 2})
    # Uneven halves, and a last batch that leaves one process with no row.
    steps = [
        {name: values[rows] for name, values in batch.items()} for rows in (slice(64), slice(33), slice(1))
    ]
    examples = stored(tmp_path, batch)
    ranker, alone = fitter(encoder, batch, examples, settings)
    torch.save((ranker, examples, steps), tmp_path / "job.pt")
    for step in steps * 2:
        alone.learn(step)

    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).with_name("sharded_steps.py")
    subprocess.run([*launch, f"--master-port={free_port()}", script, tmp_path], check=True, timeout=300)
    outcomes = torch.load(tmp_path / "outcomes.pt")
    total = len(list(ranker.parameters()))
    assert 0 == outcomes[10**9]["sharded"] < outcomes[100]["sharded"] < outcomes[0]["sharded"] == total
    for outcome in outcomes.values():
        torch.testing.assert_close(outcome["state"], alone.state(), atol=2e-5, rtol=1e-3)
