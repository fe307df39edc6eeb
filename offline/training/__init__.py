"""The life of a model: train, evaluate, release, roll back."""

from adloom.offline.training.evaluation import evaluate
from adloom.offline.training.following.follower import follow
from adloom.offline.training.release import release_model, rollback_model
from adloom.offline.training.trainer import train

__all__ = ["evaluate", "follow", "release_model", "rollback_model", "train"]
