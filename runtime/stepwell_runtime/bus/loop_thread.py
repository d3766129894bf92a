"""An event loop for the async handlers of a run whose host has none."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future


class LoopThread:
    def __init__(self) -> None:
        begun: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            begun.set_result((asyncio.get_running_loop(), over := asyncio.Event()))
            await over.wait()

        def work() -> None:
            try:
                asyncio.run(serving := serve())
            except Exception as error:  # Such as having no descriptor left.
                if begun.done():
                    raise
                serving.close()
                begun.set_exception(error)

        self._thread = threading.Thread(target=work, name="stepwell-loop", daemon=True)
        self._thread.start()
        self.loop, self._over = begun.result()

    def close(self, timeout: float) -> None:
        """Cancels the tasks that are left, and waits that long for them to clean up."""
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._over.set)
        self._thread.join(timeout)
