"""Seeded traffic with known truth, for demos, tests and benchmarks."""

from adloom.offline.simulator.export import json_lines, messages
from adloom.offline.simulator.project import FEATURES as FEATURES
from adloom.offline.simulator.project import make_project
from adloom.offline.simulator.traffic import Simulator
from adloom.offline.simulator.vocabulary import ATTRIBUTES as ATTRIBUTES

__all__ = ["Simulator", "json_lines", "make_project", "messages"]
