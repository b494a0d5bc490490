"""Requests wait here, in order, for the one thread that runs the model.

That thread never waits for a client, so one that reads slowly holds up nobody.
"""

import asyncio
import collections
import contextlib
import threading
import traceback
from typing import NoReturn

from common.base import console
from common.base.errors import UserError
from common.serving.refusals import Refusal
from common.serving.replies import Answer, End, Question, answered


class Turn:
    """One request's place in the line. The web server's thread makes it, and reads from it."""

    def __init__(self, question: Question):
        self.question = question
        self.abandoned = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[str | End | Refusal] = asyncio.Queue()

    def tell(self, event: str | End | Refusal) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next(self) -> str | End:
        event = await self._events.get()
        if isinstance(event, Refusal):
            raise event
        return event


class Line:
    def __init__(self, capacity: int):
        self._capacity = capacity
        self._waiting: collections.deque[Turn] = collections.deque()
        self._changed = threading.Condition()

    def join(self, question: Question) -> Turn:
        with self._changed:
            if len(self._waiting) >= self._capacity:
                full = f"The queue is full, at --max_queue={self._capacity}. Try again shortly."
                raise Refusal(429, "queue_full", full)
            self._waiting.append(turn := Turn(question))
            self._changed.notify()
        return turn

    def leave(self, turn: Turn) -> None:
        turn.abandoned = True
        with self._changed, contextlib.suppress(ValueError):
            self._waiting.remove(turn)
        turn.tell(Refusal(499, "client_left", "The client closed the connection."))

    def work(self, answer: Answer) -> NoReturn:
        """Answers until it is interrupted, and then tells all who still wait."""
        current: list[Turn] = []
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting)
                    current = [self._waiting.popleft()]
                _take(current[0], answer)
        finally:
            with self._changed:
                for turn in (*current, *self._waiting):
                    turn.tell(Refusal(503, "server_stopping", "The server is stopping."))


def _take(turn: Turn, answer: Answer) -> None:
    try:
        for event in answered(turn.question, answer):
            if turn.abandoned:
                return
            turn.tell(event)
    except UserError as error:
        turn.tell(Refusal(400, "invalid_value", str(error), "messages"))
    except Exception:  # One bad reply should not end the server.
        console.say(traceback.format_exc())
        turn.tell(Refusal(500, "model_failed", "The model failed. The server's log has the cause."))
