"""An owner on a loop of its own, with no broker and no faust."""

import asyncio
import threading
from contextlib import suppress

from adloom.streams.worker.owner import Owner


class NoRequests(list):
    admit = list.append
    answer_batch = list.clear


class OwnerThread:
    def __init__(self, requests=None):
        self.loop, self._queue = asyncio.new_event_loop(), asyncio.Queue()
        self.owner = Owner(self._queue, NoRequests() if requests is None else requests)
        self._working = self.loop.create_task(self._work())
        self._thread = threading.Thread(target=self.loop.run_until_complete, args=(self._working,))
        self._thread.start()

    def start(self, task, alone=False):
        async def finished():
            return await self.owner.start(task, alone)

        return asyncio.run_coroutine_threadsafe(finished(), self.loop)

    def close(self):
        self.loop.call_soon_threadsafe(self._working.cancel)
        self._thread.join()
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()

    async def _work(self):
        with suppress(asyncio.CancelledError):
            while True:
                await self.owner.work(await self._queue.get())
