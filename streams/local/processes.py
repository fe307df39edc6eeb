"""Child processes that cannot outlive their parent, however it ends."""

import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from typing import Any, Self

# The guard waits on a pipe that only the parent can write to. The kernel closes that pipe when the
# parent dies, even of SIGKILL, and the guard then kills its process group, which the child has joined.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]


class Child:
    """A process, in a group of its own, that ends with this one. Options go to `subprocess.Popen`.

    Ctrl-C at a terminal reaches only the parent, which stops its children in the order it chooses.
    """

    def __init__(self, command: Sequence[str | os.PathLike[str]], **options: Any) -> None:
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        options.setdefault("stdin", subprocess.DEVNULL)
        try:
            self.process = subprocess.Popen(command, process_group=self._guard.pid, **options)
        except BaseException:
            self._guard.communicate()
            raise

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def stop(self, grace_s: float = 30) -> int:
        """Asks the process to end, kills it after `grace_s`, and returns its exit status."""
        try:
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)  # a suspended process cannot act on SIGTERM
            self.process.wait(grace_s)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()
        return self.process.wait()

    def kill(self) -> None:
        """Kills the process and everything that it started."""
        if self._guard.returncode is None:
            self._guard.communicate()
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def free_port(port: int = 0) -> int:
    """A loopback port that nothing listens on. Raises OSError if `port` is given and taken."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return int(probe.getsockname()[1])
