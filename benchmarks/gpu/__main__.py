"""Checks the GPU path against the CPU and measures it, within ten minutes and with no Kafka or network.

Each section has its own process, so one that fails or hangs stops no other. The exit status says if any did.
"""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import note, parser, report

_SECONDS = 570
# Of those, what is kept for each section while earlier ones run. A first run spends most on compiling.
_KEPT = {"trial": 60, "results": 120, "scan": 20, "requests": 90, "training": 30}


def main() -> None:
    began, arguments = time.monotonic(), parser(__doc__)
    arguments.add_argument("--interpret", action="store_true", help="a tiny run with no GPU, and no speeds")
    arguments.add_argument("--only", choices=list(_KEPT), action="append", help="run these sections")
    options = arguments.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(options.interpret))  # Triton reads it as it is imported

    from adloom.operators.index.device import INTERPRETED, UNTRIED, has_driver

    if not (options.interpret or has_driver()):
        sys.exit("There is no NVIDIA driver here. --interpret runs the checks without one.")

    from benchmarks.gpu import results, scanning, serving, training
    from benchmarks.gpu.interpreting import hurry_the_interpreter, short_rounds
    from benchmarks.gpu.sections import Run, short

    run = Run(UNTRIED, (10**6, 10**7, 10**8), (1, 16, 64), catalogue=200_000, checked=30_000)
    if options.interpret:
        hurry_the_interpreter()
        run = Run(INTERPRETED, (8192,), (6,), catalogue=300, checked=300)
    sections = {
        "trial": results.trial,
        "results": results.results,
        **{f"scan {short(count)}": partial(scanning.scans, count=count) for count in run.sizes},
        "requests": serving.requests,
        "training": training.training,
    }
    names = [name for name in sections if name.split()[0] in (options.only or _KEPT)]
    found: dict[str, Any] = {}
    for at, name in enumerate(names):
        note(name)
        deadline = began + _SECONDS - sum(_KEPT[later.split()[0]] for later in names[at + 1 :])
        with short_rounds() if options.interpret else nullcontext():
            found[name] = _apart(partial(sections[name], run), deadline, found)
    ratios = {
        name.removeprefix("ratios."): found.pop(name) for name in list(found) if name.startswith("ratios.")
    }
    report(found, ratios, options.json)
    sys.exit(any(found[name] != "passed" for name in names))


def _apart(section: Callable[[], Any], deadline: float, found: dict[str, Any]) -> str:
    """Run a section, add its figures to `found` as they come, and say how it ended."""
    context = multiprocessing.get_context("fork")  # this process never starts CUDA
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_figures, args=(section, sender))
    process.start()
    sender.close()
    try:
        with suppress(EOFError):
            while receiver.poll(max(deadline - time.monotonic(), 0)):
                if isinstance(message := receiver.recv(), str):
                    return message
                found.update([message])
            return "failed: it ran out of time"
        return "failed: its process died"
    finally:
        process.kill()
        process.join()


def _send_figures(section: Callable[[], Any], sender: Connection) -> None:
    try:
        for figure in section():
            sender.send(figure)
        sender.send("passed")
    except Exception as error:
        traceback.print_exc()
        sender.send(f"failed: {type(error).__name__}: {error}"[:500])


if __name__ == "__main__":
    main()
