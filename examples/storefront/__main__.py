"""Start a broker, adloom and the shop on loopback, until Ctrl-C or SIGTERM. Nothing is kept."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from adloom.schemas import AdloomError
from adloom.streams.local.broker import temporary_broker
from adloom.streams.local.processes import Child, free_port

from . import feed
from .ads import Adloom
from .shop import make_app

ADLOOM = [sys.executable, "-m", "adloom.cli"]

# These go in the project's file, so that other commands find the running shop.
_ADDRESSES = """
[kafka]
brokers = "{brokers}"

[http]
port = {port}
public_url = "{url}"
"""


@contextmanager
def local_adloom(url: str, port: int) -> Iterator[Child]:
    """`adloom init`, `adloom broker` and `adloom run`, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="adloom-shop-") as project, temporary_broker() as broker:
        # Settings meant for another project must not send this one's data there.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ADLOOM_")}
        subprocess.run([*ADLOOM, "init", project], env=environment, check=True, stdout=subprocess.DEVNULL)
        settings = (Path(__file__).parent / "adloom.toml").read_text()
        addresses = _ADDRESSES.format(brokers=broker.address, port=port, url=url)
        Path(project, "adloom.toml").write_text(settings + addresses)
        print(f"adloom's project is {project}", flush=True)
        pipeline = Child([*ADLOOM, "run"], cwd=project, env=environment)
        try:
            yield pipeline
        finally:
            pipeline.kill()  # its data is thrown away, so there is nothing to drain


async def wait_for_ads(url: str, count: int, pipeline: Child) -> None:
    """Until the worker is ready and holds that many ads."""
    async with aiohttp.ClientSession(url) as http:
        while pipeline.running:
            with suppress(aiohttp.ClientError):
                async with http.get("/state", raise_for_status=True) as reply:
                    if (await reply.json())["ads"] >= count:
                        return
            await asyncio.sleep(0.2)
    raise AdloomError("adloom stopped before it was ready; its own message says why.")


async def serve(listener: socket.socket, adloom_url: str, pipeline: Child) -> None:
    shop_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    adloom, ads = Adloom(adloom_url), feed.ads(shop_url)
    runner = web.AppRunner(make_app(adloom), shutdown_timeout=2)
    await runner.setup()
    try:
        await wait_for_ads(adloom_url, 0, pipeline)
        await adloom.send("campaigns", feed.campaigns())
        await adloom.send("ads", ads)
        await wait_for_ads(adloom_url, len(ads), pipeline)
        await web.SockSite(runner, listener).start()
        print(f"The shop is open at {shop_url} (Ctrl-C stops it).", flush=True)
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
        await adloom.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.storefront", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the shop's port; by default any free one")
    arguments = parser.parse_args()
    logging.basicConfig(format="shop: %(message)s")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with suppress(KeyboardInterrupt), socket.create_server(("127.0.0.1", arguments.port)) as listener:
            print("Starting Kafka and adloom. A first start compiles kernels, for some minutes.", flush=True)
            port = free_port()
            url = f"http://127.0.0.1:{port}"
            with local_adloom(url, port) as pipeline:
                asyncio.run(serve(listener, url, pipeline))
    except (AdloomError, OSError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
