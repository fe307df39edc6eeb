"""What a test needs beyond Python: without it the test is skipped, except in CI, where it fails."""

import os
import shutil

import pytest

IN_CI = os.environ.get("CI", "").lower() not in ("", "0", "false")


def unavailable(reason):
    if IN_CI:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(name):
    if shutil.which(name) is None:
        unavailable(f"{name} is not installed.")
