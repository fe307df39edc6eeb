"""An S3 server on loopback, SeaweedFS, behind a relay that counts requests and can hang."""

import json
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from pyarrow import fs

from adloom.streams.local.processes import Child, free_port

_KEY, _SECRET = "adloom", "only-on-loopback"
_REQUEST = re.compile(rb"(?:GET|HEAD|PUT|POST|DELETE) \S+ HTTP/")


# With these set, the AWS library asks no metadata service who or where it is.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": _KEY,
    "AWS_SECRET_ACCESS_KEY": _SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}


class ObjectStore:
    """`address` is a `data_dir` in an empty bucket. It needs the program `weed`, and `ENVIRONMENT`."""

    def __init__(self, folder: Path) -> None:
        self.requests = 0
        self._folder, self._port = folder, free_port()
        self._relay = socket.create_server(("127.0.0.1", 0))
        self._answering = threading.Event()
        self._answering.set()
        endpoint = f"127.0.0.1:{self._relay.getsockname()[1]}"
        self._options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
        query = "&".join(f"{name}={value}" for name, value in self._options.items())
        self.address = f"s3://ads/adloom?{query}"

    def __enter__(self) -> Self:
        self._server = self._start()
        threading.Thread(target=self._accept, daemon=True).start()
        store = fs.S3FileSystem(
            access_key=_KEY, secret_key=_SECRET, allow_bucket_creation=True, **self._options
        )
        deadline = time.monotonic() + 120
        while self._server.running and time.monotonic() < deadline:
            with suppress(OSError):
                store.create_dir("ads")
                return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"The object store did not start:\n{(self._folder / 'log').read_text()}")

    def __exit__(self, *_: object) -> None:
        self._relay.close()
        self._server.kill()

    @contextmanager
    def hung(self) -> Iterator[None]:
        """Meanwhile connections are taken, and no byte passes. What was sent arrives afterwards."""
        self._answering.clear()
        try:
            yield
        finally:
            self._answering.set()

    def _start(self) -> Child:
        self._folder.mkdir()
        user = {
            "name": _KEY,
            "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
            "actions": ["Admin"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        parts = ("master", "volume", "filer", "s3")
        flags = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")} | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 256,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.port": self._port,
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self._folder / "log").open("w") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            return Child(command, cwd=self._folder, stdout=log, stderr=log)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self._relay.accept()[:1], daemon=True).start()

    def _connect(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._copy, args=(server, client), daemon=True).start()
            self._copy(client, server)

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.requests += bool(_REQUEST.match(data))
                self._answering.wait()
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
