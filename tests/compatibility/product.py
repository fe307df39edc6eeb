"""adloom as its users reach it: the command, and its processes over HTTP."""

import json
import socket
import subprocess
import sysconfig
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

from typer.testing import CliRunner

from adloom.cli.main import app

ADLOOM = Path(sysconfig.get_path("scripts")) / "adloom"
PATIENCE_S = 300  # a first start compiles the kernels

# Loopback never goes through a proxy, whatever the environment says.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def adloom(project, *arguments):
    """What a command prints with --json. It runs in this process, which saves importing torch each time."""
    with chdir(project):
        outcome = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert outcome.exit_code == 0, f"adloom {' '.join(arguments)}: {outcome.output}"
    return json.loads(outcome.stdout)


def wait_for(what, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE_S} s for {what}."
        time.sleep(0.1)
    return found


class Server:
    """One `adloom run` on loopback."""

    def __init__(self, project, role, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.role, self.log = role, log
        command = [ADLOOM, "run", "--role", role, "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(command, cwd=project, stdout=log, stderr=log)

    def call(self, method, path, body=None):
        """The status and the body of the answer."""
        data = json.dumps(body or {}).encode() if method == "POST" else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, method=method)
        try:
            with DIRECT.open(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def rank(self, request):
        return json.loads(self.call("POST", "/rank", request)[1])

    def state(self):
        return json.loads(self.call("GET", "/state")[1])

    def is_ready(self):
        assert self.process.poll() is None, f"The {self.role} ended before it was ready."
        with suppress(OSError):
            return self.call("GET", "/readyz")[0] == 200

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.process.kill()
        self.process.wait()
        self.log.seek(0)
        print(self.log.read().decode())  # pytest shows it with a failure


@contextmanager
def running(**project_by_role):
    """A ready server for each role, in the order given."""
    servers = []
    with tempfile.TemporaryDirectory() as logs, ExitStack() as files:
        try:
            for role, project in project_by_role.items():
                servers.append(Server(project, role, files.enter_context(Path(logs, role).open("a+b"))))
            for server in servers:
                wait_for(f"the {server.role}", server.is_ready)
            yield servers
        finally:
            for server in reversed(servers):
                server.stop()
