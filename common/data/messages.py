"""One turn of a conversation with a bot."""

from typing import NamedTuple


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant".
    content: str
