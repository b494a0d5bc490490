"""Listens, and answers until it is interrupted."""

import errno
import json
import os
import socket
import threading
from pathlib import Path
from typing import NoReturn

import uvicorn

from common.base import command, console
from common.base.errors import UserError
from common.data.messages import Message
from common.serving import app
from common.serving.line import Line
from common.serving.replies import Answer, Question, answered
from common.serving.schema import Json
from common.serving.settings import ServeSettings, is_loopback


def serve(answer: Answer, settings: ServeSettings) -> NoReturn:
    """Calls `answer` on this thread, for one request at a time. Its `UserError` is the client's."""
    line, model = Line(settings.max_queue), _model(Path(settings.model_dir))
    config = uvicorn.Config(
        app.build(line, model, settings.key),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    with _listen(settings) as listener:
        list(answered(Question([Message("user", "Hello")], max_tokens=2), answer))  # Traces it.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            _announce(listener, settings)
            line.work(answer)
        finally:
            server.should_exit = True
            thread.join()


def _model(run: Path) -> Json:
    """OpenAI's four fields, and one for the page to show."""
    record = run / "run.json"
    saved = json.loads(record.read_bytes())
    return {
        "id": _unicode(Path(os.path.abspath(run)).name),
        "object": "model",
        "created": int(record.stat().st_mtime),
        "owned_by": saved["recipe"],
        "description": _unicode(f"{run}, trained on {saved['data']}"),
    }


def _unicode(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _listen(settings: ServeSettings) -> socket.socket:
    address, port = settings.listen, settings.port
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Stop the program that has it, or take another: "
                f"{command.to_resume(port=port % 65535 + 1)}"
            ) from None
        raise UserError(
            f"Cannot listen on {address} port {port}: {error.strerror}.\n"
            "Give --listen an address of this machine, and --port a number from 1024 up."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each token goes out at once.
    return listener


def _announce(listener: socket.socket, settings: ServeSettings) -> None:
    host, port = listener.getsockname()[:2]
    if not is_loopback(host):
        console.warn("other machines can connect. The key and the chats travel unencrypted.")
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    console.say(f"Serving {settings.model_dir} at {url}, and its API at {url}/v1. Ctrl-C stops.")
