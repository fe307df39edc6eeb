"""The stored releases, and what it means for today's output to be the same as theirs."""

import gzip
import json
import math
import shutil
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(folder.name for folder in FOLDER.iterdir())

# A model computes in 32-bit floats, whose last bits depend on the CPU. A retrieval score is a sum of 8-bit
# products, where such a bit can tip a rounding.
SCORE = {"rel_tol": 1e-4, "abs_tol": 1e-7}
RETRIEVAL_SCORE = {"abs_tol": 5e-3}
EXACT_FLOAT = {"rel_tol": 1e-9, "abs_tol": 1e-9}  # partitions may interleave differently in a sum
TOLERANCES = {
    **dict.fromkeys(("p_click", "p_conversion", "experts"), SCORE),
    **dict.fromkeys(("retrieval_score", "score", "cutoff"), RETRIEVAL_SCORE),
}
# A trained model's p_click times a bid. Nobody pays these, and with the baseline they are exact too.
SCORES_IN_MICROS = ("ecpm_micros", "last_ecpm_micros", "winning_bid_micros")


@cache
def expected(release):
    return json.loads(gzip.decompress((FOLDER / release / "expected.json.gz").read_bytes()))


def copy_project(release, to, without=()):
    """A copy to work in. `without` names folders of its data_dir."""
    shutil.copytree(FOLDER / release / "project", to)
    for folder in without:
        shutil.rmtree(to / "data" / folder)
    return to


def differences(recorded, found, path="", tolerance=EXACT_FLOAT, trained=False):
    """A line for each recorded value that is missing or differs. An object may have gained fields."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        trained = recorded["model_version"] != "baseline" if "model_version" in recorded else trained
        lines = [f"{path}.{name} is missing" for name in recorded if name not in found]
        for name in filter(found.__contains__, recorded):
            own = SCORE if trained and name in SCORES_IN_MICROS else TOLERANCES.get(name, tolerance)
            lines += differences(recorded[name], found[name], f"{path}.{name}", own, trained)
        return lines
    if isinstance(recorded, list) and isinstance(found, list):
        if len(recorded) != len(found):
            return [f"{path} had {len(recorded)} items and has {len(found)}"]
        return [
            line
            for index, pair in enumerate(zip(recorded, found, strict=True))
            for line in differences(*pair, f"{path}[{index}]", tolerance, trained)
        ]
    is_inexact = type(recorded) is float or (type(recorded) is int and tolerance is SCORE)
    if is_inexact and type(found) in (int, float):
        is_same = math.isclose(recorded, found, **tolerance)
    else:
        is_same = type(recorded) is type(found) and recorded == found
    return [] if is_same else [f"{path} was {recorded!r} and is {found!r}"]
