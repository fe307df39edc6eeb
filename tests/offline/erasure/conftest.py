import socket

import pytest


@pytest.fixture(scope="session")
def no_broker():
    """Settings that name a port which is ours, and on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"kafka.brokers": f"127.0.0.1:{closed.getsockname()[1]}", "kafka.connect_timeout": "100ms"}
