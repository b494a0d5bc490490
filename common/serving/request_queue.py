"""Requests wait here, in order, for the one thread that runs the model.

That thread never waits for a client, so a client that reads slowly does not delay the others.
"""

import asyncio
import collections
import contextlib
import threading
import traceback
from typing import NoReturn

from common.base import console
from common.base.errors import UserError
from common.data.messages import ContextLengthExceeded
from common.serving.replies import Answer, End, Question, Recent, begin_reply, reply_events
from common.serving.schema import ApiError, Json


class QueuedRequest:
    """The model's thread puts the reply's events here, and the web server's thread gets them."""

    def __init__(self, question: Question):
        self.question = question
        self.cancelled = False
        self.extra_fields: Json = {}  # They are added to the response.
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[str | End | ApiError] = asyncio.Queue()

    def put(self, event: str | End | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def get(self, seconds: float | None = None) -> str | End:
        """Returns the next event, or an empty string if there is none within `seconds`."""
        try:
            async with asyncio.timeout(seconds):
                event = await self._events.get()
        except TimeoutError:
            return ""
        if isinstance(event, ApiError):
            raise event
        return event


class RequestQueue:
    def __init__(self, capacity: int):
        self._capacity = capacity
        self._waiting: collections.deque[QueuedRequest] = collections.deque()
        self._changed = threading.Condition()
        self._has_stopped = False

    def submit(self, question: Question) -> QueuedRequest:
        with self._changed:
            if self._has_stopped:
                raise _stopping()
            if len(self._waiting) >= self._capacity:
                full = f"The queue is full (--max_queue={self._capacity}). Try again shortly."
                raise ApiError(429, "queue_full", full)
            self._waiting.append(request := QueuedRequest(question))
            self._changed.notify()
        return request

    def cancel(self, request: QueuedRequest) -> None:
        request.cancelled = True
        with self._changed, contextlib.suppress(ValueError):
            self._waiting.remove(request)
        request.put(ApiError(499, "client_left", "The client closed the connection."))

    def run(self, answer: Answer, recent: Recent) -> NoReturn:
        """Answers requests until it is interrupted, and then fails the unfinished ones."""
        current: list[QueuedRequest] = []  # The request that is being answered, if any.
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting)
                    current = [self._waiting.popleft()]
                _respond(current[0], answer, recent)
        finally:
            with self._changed:
                self._has_stopped = True
                for request in (*current, *self._waiting):
                    request.put(_stopping())


def _stopping() -> ApiError:
    return ApiError(503, "server_stopping", "The server is stopping.")


def _respond(request: QueuedRequest, answer: Answer, recent: Recent) -> None:
    try:
        reply, omitted = begin_reply(request.question, answer, recent)
        request.extra_fields = {"omitted_messages": omitted} if omitted else {}
        for event in reply_events(request.question, reply):
            if request.cancelled:
                return
            if event:
                request.put(event)
    except UserError as error:
        too_long = isinstance(error, ContextLengthExceeded)
        code = "context_length_exceeded" if too_long else "invalid_value"
        request.put(ApiError(400, code, str(error), "messages"))
    except Exception:  # One failed reply should not stop the server.
        console.say(traceback.format_exc())
        message = "The model failed. The server's log has the cause."
        request.put(ApiError(500, "model_failed", message))
