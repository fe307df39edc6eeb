"""Running the shell blocks of a page as its reader would, on the tests' Kafka."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from adloom.streams.local.pipeline import Pipeline
from adloom.streams.local.processes import Child, free_port
from adloom.streams.testing.settling import SettlingClient
from tests.needs import require_program

ROOT = Path(__file__).parents[2]


def run_page(text, folder, settings, **variables):
    """Each block with what it printed. Like a reader, it lets the pipeline catch up between blocks."""
    require_program("bash")
    port, page_port, kafka = free_port(), free_port(), settings.kafka
    environment = os.environ | variables
    environment |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
        "ADLOOM_HTTP_PORT": str(port),
        "ADLOOM_KAFKA_BROKERS": kafka.brokers,
        "ADLOOM_KAFKA_PREFIX": kafka.prefix,
        "ADLOOM_KAFKA_PARTITIONS": str(kafka.partitions),
    }
    printed, client = {}, None
    with ExitStack() as stack:
        for block in re.findall(r"```sh\n(.*?)\n```", text, re.DOTALL):
            if block == "adloom run":
                child = stack.enter_context(Child(block.split(), cwd=folder, env=environment))
                pipeline = Pipeline(settings, port=port)
                wait_until(pipeline.is_ready, child)
                client = stack.enter_context(SettlingClient(settings, pipeline))
            elif block == "python page.py":
                child = stack.enter_context(Child(block.split(), cwd=folder, env=environment))
                wait_until(lambda: is_listening(page_port), child)
            elif block != "adloom broker":
                script = re.sub(r"\b8080\b", str(port), re.sub(r"\b8000\b", str(page_port), block))
                done = subprocess.run(
                    ["bash", "-ec", script + "\necho; pwd"],
                    cwd=folder,
                    env=environment,
                    capture_output=True,
                    text=True,
                    timeout=600,
                )
                assert done.returncode == 0, f"{block}\n{done.stderr}"
                printed[block], _, folder = done.stdout.rstrip().rpartition("\n")
                if client:
                    client.settle(120)
    return printed


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(is_ready, child, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not is_ready():
        assert child.running and time.monotonic() < deadline, f"{child.process.args} did not become ready"
        time.sleep(0.1)


def output_of(printed, command):
    (output,) = (output for block, output in printed.items() if command in block)
    return output
