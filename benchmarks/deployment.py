"""Intakes and workers as real processes, and what they report about themselves."""

import shutil
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from adloom.schemas.settings import Settings
from adloom.streams.local.pipeline import Pipeline, Role

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Node(Pipeline):
    """One intake or worker, whose output goes to the file `log`."""

    def __init__(self, settings: Settings, role: Role, log: Path, env: Mapping[str, str] | None) -> None:
        super().__init__(settings, role, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)
        self.settings, self.role, self.log = settings, role, log
        self.start(wait=False)
        threading.Thread(target=self._copy_output, daemon=True).start()

    def _copy_output(self) -> None:
        # Through a pipe, so that a process which may not write files can still log.
        with self.process.stdout as output, self.log.open("wb", buffering=0) as file:
            shutil.copyfileobj(output.raw, file)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def rank(self, request: dict[str, Any]) -> dict[str, Any]:
        with _DIRECT.open(self.url + "/rank", msgspec.json.encode(request), timeout=60) as response:
            return msgspec.json.decode(response.read())


class Deployment:
    """The running processes of one project, in the environment `env`. Leaving it kills them."""

    def __init__(self, settings: Settings, env: Mapping[str, str] | None = None) -> None:
        self.settings, self.env = settings, env
        self.nodes: list[Node] = []
        self._started = 0

    def add(
        self,
        role: Role,
        env: Mapping[str, str] | None = None,
        shard: int | None = None,
        settings: Settings | None = None,
    ) -> Node:
        """`settings` take the place of the project's."""
        self._started += 1
        settings, logs = settings or self.settings, self.settings.path("logs")
        logs.mkdir(exist_ok=True)
        if shard is not None:
            settings = settings.model_copy(
                update={"worker": settings.worker.model_copy(update={"shard": shard})}
            )
        self.nodes.append(Node(settings, role, logs / f"{self._started:03d}-{role}.log", env or self.env))
        return self.nodes[-1]

    def add_like(self, node: Node, env: Mapping[str, str] | None = None) -> Node:
        """Another of its role and its shard."""
        return self.add(node.role, env, settings=node.settings)

    def of(self, role: Role) -> list[Node]:
        return [node for node in self.nodes if node.role == role]

    def kill(self, node: Node) -> None:
        self.nodes.remove(node)
        node.kill()

    def stop(self, node: Node) -> None:
        self.nodes.remove(node)
        if status := node.stop():
            raise RuntimeError(f"A {node.role} ended with status {status} on SIGTERM:\n{_tail(node)}")

    def wait(
        self, what: str, done: Callable[[], object], timeout_s: float = 600, every_s: float = 0.1
    ) -> None:
        """Waits until `done()`. A process that ends by itself meanwhile is an error."""
        deadline = time.monotonic() + timeout_s
        while True:
            for node in self.nodes:
                if (status := node.process.poll()) is not None:
                    raise RuntimeError(f"A {node.role} ended by itself with status {status}:\n{_tail(node)}")
            with suppress(TimeoutError):  # on a busy machine, a process may be slow to say how it stands
                if done():
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Waited {timeout_s:g} s for {what}:\n" + "\n".join(map(_tail, self.nodes))
                )
            time.sleep(every_s)

    def wait_until_ready(self) -> None:
        self.wait("every process to be ready", lambda: all(node.is_ready() for node in self.nodes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in list(self.nodes):
            self.kill(node)


def _tail(node: Node) -> str:
    return "\n".join([f"--- {node.log.name}", *node.log.read_text(errors="replace").splitlines()[-25:]])
