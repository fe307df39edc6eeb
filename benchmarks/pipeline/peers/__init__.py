"""Runs each peer in an environment of its own, made once in build/peers."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from adloom.streams.local.processes import Child
from benchmarks.harness import note


class Peer(NamedTuple):
    requirements: list[str]
    events: int  # the start of the stream, enough to keep it busy for about 20 s
    ratio: str


PEERS = {
    "quix": Peer(["quixstreams==3.28.1"], 400_000, "vs_quix"),
    "faust": Peer(
        ["faust-streaming==0.15.3", "aiokafka[lz4]==0.14.0", "orjson", "uvloop"], 60_000, "vs_faust_tables"
    ),
}
_HERE = Path(__file__).parent


def run_peer(name: str, folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    """The peer's CPU seconds, and its final state for each key in the job's sample."""
    command = [_python(name), _HERE / f"with_{name}.py", json.dumps(job)]
    folder.mkdir()
    with Child(command, cwd=folder, stdout=sys.stderr) as peer:
        if peer.process.wait(timeout=1_800):
            raise RuntimeError(f"The peer {name} failed; its output is above.")
    return json.loads((folder / "report.json").read_text())


def _python(name: str) -> Path:
    home = _HERE.parents[2] / "build" / "peers" / name
    python, installed, wanted = home / "bin" / "python", home / "installed.json", PEERS[name].requirements
    if not installed.exists() or json.loads(installed.read_text()) != wanted:
        note(f"installing {name} in {home}...")
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True, stdout=sys.stderr)
        installed.write_text(json.dumps(wanted))
    return python
