"""Run under torchrun by test_fitting.py: the same steps with no, some and all parameters sharded."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from adloom.models.training.fitting import Fitter
from adloom.models.training.objectives import RankingObjective
from adloom.models.training.sharding import is_sharded, join_process_group

folder = Path(sys.argv[1])
ranker, examples, steps = torch.load(folder / "job.pt", weights_only=False)
outcomes = {}
with join_process_group("cpu", 0) as group:
    for above in (10**9, 100, 0):
        state = None
        for _ in range(2):  # The second round resumes from the first one's checkpoint.
            objective, member = RankingObjective(steps[0], 1), replace(group, shard_above=above)
            fitter = Fitter(ranker, objective, examples, ranker.settings, 0, member)
            if state:
                fitter.restore(state)
            for step in steps:
                fitter.learn(step)
            state = fitter.state()
        outcomes[above] = {"state": state, "sharded": sum(map(is_sharded, fitter._learner.parameters()))}
    if group.leads:
        torch.save(outcomes, folder / "outcomes.pt")
