"""Runs each peer in an environment of its own, made once in build/peers."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from adloom.streams.processes import Child
from benchmarks.harness import note

REQUIREMENTS = {
    "quix": ["quixstreams==3.28.1"],
    "faust": ["faust-streaming==0.15.3", "aiokafka[lz4]==0.14.0", "orjson", "uvloop"],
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
    python, installed = home / "bin" / "python", home / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != REQUIREMENTS[name]:
        note(f"installing {name} in {home}...")
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True, stdout=sys.stderr
        )
        installed.write_text(json.dumps(REQUIREMENTS[name]))
    return python
