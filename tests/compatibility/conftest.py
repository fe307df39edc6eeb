import pytest

from tests.compatibility.stored import RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    """The name of each folder in releases/."""
    return request.param
