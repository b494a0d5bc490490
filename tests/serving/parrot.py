"""A bot with no model, behind the real server. It says the user's last words again, a byte a token.

It logs each question, and each token of a reply that begins with "slowly", to the run folder.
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
    text += f" (at {question.temperature})" if question.temperature else ""
    pieces = serving.text_pieces(tokens(text), lambda ids: bytes(ids).decode(errors="replace"))
    return serving.Reply(sum(len(message.content) for message in question.messages), pieces, 4000)


if os.environ.get("PARROT_WITHOUT_SOCKET_TABLES"):  # As on macOS.
    access.peer_user = lambda ours, theirs: None

with errors.reported():
    settings = serving.ServeSettings(**flags.parse(serving.ServeSettings, sys.argv, ""))
    serving.serve(answer, settings)
