"""One turn of a conversation with a bot."""

from typing import NamedTuple

from common.base.errors import UserError


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant".
    content: str


class ContextLengthExceeded(UserError):
    """The messages have more tokens than the model can read."""
