"""The pipeline in a child process, for the demo, tests and benchmarks, and for intake beside a worker."""

import json
import logging
import subprocess
import sys
import time
import urllib.request
from typing import Any, Literal, Self

from pydantic import BaseModel, SecretStr

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.worker import HttpSettings
from adloom.streams.local.processes import Child, free_port

Role = Literal["all", "intake", "worker"]

_READY_TIMEOUT_S = 300
# Loopback never goes through a proxy, whatever the environment says.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Pipeline:
    """`adloom run` on loopback, with the features already released. Options go to `Popen`."""

    def __init__(self, settings: Settings, role: Role = "all", port: int = 0, **options: Any) -> None:
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        http = HttpSettings(port=port, **settings.http.model_dump(include={"public_url"}, exclude_unset=True))
        self._settings = settings.model_copy(update={"http": http, "root": settings.path("")})
        self._role = role
        self._options = options

    def start(self, wait: bool = True) -> Self:
        level = logging.getLogger("adloom").getEffectiveLevel()
        command = [sys.executable, "-P", "-m", "adloom.streams.service", self._role, str(level)]
        self._child = Child(command, stdin=subprocess.PIPE, **self._options)
        self.process = self._child.process
        try:
            # Through a pipe, because settings hold secrets and a command line is public.
            with self.process.stdin as pipe:  # type: ignore[union-attr]
                pipe.write(json.dumps(self._settings, default=_revealed).encode())
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _READY_TIMEOUT_S
        while not self.is_ready():
            if not self._child.running:
                raise AdloomError("The pipeline stopped before it was ready; its own message says why.")
            if time.monotonic() > deadline:
                raise AdloomError(f"The pipeline was not ready within {_READY_TIMEOUT_S} s; see its log.")
            time.sleep(0.05)

    def is_ready(self) -> bool:
        try:
            return bool(self.get("/readyz"))
        except OSError:
            return False

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=10) as response:
            return str(response.read().decode())

    def state(self) -> dict[str, Any]:
        """A worker's positions, releases, model_version, kernel, ads and spend."""
        return dict(json.loads(self.get("/state")))

    def stop(self) -> int:
        """Drain, write a snapshot and end. Returns the exit status."""
        return self._child.stop(grace_s=60)

    def kill(self) -> None:
        self._child.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and issubclass(error_type, KeyboardInterrupt):
            self.kill()
        else:
            self.stop()


def _revealed(value: object) -> object:
    """Settings as JSON, with the secrets and the fields that a dump leaves out."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {fields[name].alias or name: getattr(value, name) for name in value.model_fields_set}
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
