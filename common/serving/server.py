"""Starts the web server, and answers requests until it is interrupted."""

import errno
import json
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NoReturn

import uvicorn

from common.base import access, command, console
from common.base.errors import UserError
from common.data.messages import Message
from common.serving import app, connections
from common.serving.replies import Answer, Question, Recent, reply_events
from common.serving.request_queue import RequestQueue
from common.serving.schema import Json
from common.serving.settings import ServeSettings
from common.training import signals


def serve(answer: Answer, settings: ServeSettings, recent: Recent = list) -> NoReturn:
    """Calls `answer` on this thread, one request at a time. A `UserError` goes to the client.

    `recent` returns the newest messages of a long chat on the page: those that the bot should read.
    """
    queue, model = RequestQueue(settings.max_queue), _model(settings)
    new_key = "" if settings.key or access.can_identify_users() else secrets.token_hex(16)
    config = uvicorn.Config(
        app.build(queue, model, settings.key or new_key, settings.origins),
        http=connections.Connection,
        backlog=connections.BACKLOG,
        proxy_headers=False,  # X-Forwarded-For would let a client name another user's socket.
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    with _listen(settings) as listener, signals.handled_by(_stop):
        # The first reply compiles the model. It keeps the usual limit, which may size a cache.
        hello = Question([Message("user", "Hello")])
        list(reply_events(hello, answer(hello)._replace(max_tokens=2)))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            _announce(listener, settings, new_key)
            queue.run(answer, recent)
        finally:
            server.should_exit = True
            thread.join()


def _stop(number: int, frame: object) -> None:
    if number != signals.SUSPENSION:
        raise SystemExit(128 + number)


def _model(settings: ServeSettings) -> Json:
    """OpenAI's four fields for a model, and a description for the page."""
    run = Path(settings.model_dir)
    if settings.checkpoint == "base":  # There may be no run folder.
        created, owner, description = time.time(), "base", "The pretrained model, not fine-tuned"
    else:
        saved = json.loads((record := run / "run.json").read_bytes())
        created, owner = record.stat().st_mtime, saved["recipe"]
        description = f"{run}, trained on {saved['data']}"
    return {
        "id": _unicode(Path(os.path.abspath(run)).name),
        "object": "model",
        "created": int(created),
        "owned_by": owner,
        "description": _unicode(description),
    }


def _unicode(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _listen(settings: ServeSettings) -> socket.socket:
    address, port = settings.listen, settings.port
    try:
        return access.listen(address, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Stop the program that has it, or use another port: "
                f"{command.to_resume(port=port % 65535 + 1)}"
            ) from None
        raise UserError(
            f"Cannot listen on {address} port {port}: {error.strerror}.\n"
            "Give --listen an address of this machine, and --port a number from 1024 up."
        ) from None


def _announce(listener: socket.socket, settings: ServeSettings, new_key: str) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://{access.host_and_port(host, port)}"
    if not access.is_loopback(host):
        console.warn("other machines can connect. The key and the chats travel unencrypted.")
    if new_key:
        console.say(
            "This system cannot tell which user connects, so the server has made a key.\n"
            f"Open {url}/#key={new_key} to chat. API clients need that key too."
        )
    console.say(f"Serving {settings.model_dir} at {url}, and its API at {url}/v1. Ctrl-C stops.")
