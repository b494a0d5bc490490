"""Closes connections that send no request, so that they cannot use up the file descriptors."""

import asyncio
import resource
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 10
MAX_IDLE = min(256, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
BACKLOG = MAX_IDLE // 2  # asyncio accepts this many at once, before any of them can be closed.


class Connection(H11Protocol):
    """A connection that is closed if a request's headers do not arrive within IDLE_SECONDS.

    The time counts from its start or its last response. uvicorn's own timeout starts only after a
    response, and any byte cancels it.
    """

    _timers: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}  # The oldest is first.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def _start_timer(self) -> None:
        self._cancel_timer()
        self._timers[self] = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        if len(self._timers) > MAX_IDLE:
            next(iter(self._timers))._close_if_idle()

    def _cancel_timer(self) -> None:
        if timer := self._timers.pop(self, None):
            timer.cancel()

    def _close_if_idle(self) -> None:
        self._cancel_timer()
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
