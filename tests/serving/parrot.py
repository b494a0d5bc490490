"""A bot with no model, behind the real server. It says the user's last words again, a byte a token.

It logs each question, and each token of a reply that begins with "slowly", to the run folder.
It reads 20,000 characters at most, and keeps $PARROT_HISTORY earlier messages of the page's chat.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

from common import UserError, serving
from common.base import access, errors, flags


def log(name, line):
    with open(Path(settings.model_dir, name), "a") as file:
        print(line, file=file)


def endless_prompt():
    while True:
        time.sleep(0.03)
        log("tokens", "")
        yield None


def tokens(text):
    for byte in itertools.cycle(text.encode()) if text.startswith("slowly") else text.encode():
        if text.startswith("slowly"):
            time.sleep(0.03)
            log("tokens", byte)
        if byte == 0:
            raise RuntimeError("a secret cause")
        yield byte


def answer(question):
    log("questions", json.dumps(vars(question)))
    text = question.messages[-1].content
    if text == "refuse":
        raise UserError("That is too much.")
    length = sum(len(message.content) for message in question.messages)
    if length > 20_000:
        raise serving.ContextLengthExceeded(f"That is {length:,} tokens. The limit is 20,000.")
    if text == "read forever":
        return serving.Reply(length, endless_prompt(), 4000)
    if question.temperature and text.startswith("when retried: "):
        text = text.removeprefix("when retried: ").replace("fail", "oh\0")
    text += f" (at {question.temperature})" if question.temperature else ""
    pieces = serving.text_pieces(tokens(text), lambda ids: bytes(ids).decode(errors="replace"))
    return serving.Reply(length, itertools.chain([None], pieces), 4000)


if os.environ.get("PARROT_WITHOUT_SOCKET_TABLES"):  # As on macOS.
    access.peer_user = lambda ours, theirs: None

with errors.reported():
    settings = serving.ServeSettings(**flags.parse(serving.ServeSettings, sys.argv, ""))
    history = int(os.environ.get("PARROT_HISTORY", 100))
    serving.serve(answer, settings, recent=lambda messages: messages[-1 - history :])
