"""The routes: OpenAI's API under /v1, /health, and the chat page at /."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from common.serving import schema
from common.serving.guard import Guard
from common.serving.replies import End
from common.serving.request_queue import QueuedRequest, RequestQueue
from common.serving.schema import ApiError, Completion, Json

MAX_BODY_BYTES = 256_000
BODY_SECONDS = 30
HEARTBEAT_SECONDS = 5  # A stream is never silent for longer, so a client can detect a dead one.

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in ("api.js", "chat.js", "log.js")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build(queue: RequestQueue, model: Json, key: str, origins: Sequence[str]) -> Starlette:
    """`model` describes the run that answers, in the format of /v1/models."""
    api = _Api(queue, model)
    routes = [
        Route("/v1/chat/completions", api.complete, methods=["POST"]),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        Route("/health", _health),
        *(Route(path, _file(*file)) for path, file in _PAGE.items()),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    guard = Middleware(Guard, key, origins)
    middleware = [cors, guard] if origins else [guard]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _file(name: str, kind: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).parent / "page" / name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, media_type=kind, headers=_PAGE_HEADERS)

    return send


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "This server has POST /v1/chat/completions and GET /v1/models."
        error = ApiError(error.status_code, "unknown_url", f"{error.detail}. {known}")
    return error.response() if isinstance(error, ApiError) else Response(status_code=499)


class _Api:
    def __init__(self, queue: RequestQueue, model: Json):
        self._queue, self._model, self._name = queue, model, str(model["id"])
        self._watchers: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references.

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def show_model(self, request: Request) -> Response:
        self._require_model(request.path_params["name"])
        return JSONResponse(self._model)

    def _require_model(self, name: str) -> None:
        if name != self._name:
            message = f"There is no model {name[:200]!r} here. This server has {self._name!r}."
            raise ApiError(404, "model_not_found", message, "model")

    async def complete(self, request: Request) -> Response:
        chat = schema.read(await _body(request))
        self._require_model(chat.model or self._name)
        queued = self._queue.submit(chat.question())
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, queued))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        completion = Completion(self._name, chat)
        if chat.stream:
            first = await queued.get(HEARTBEAT_SECONDS)  # Until then, an error sets the status.
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            events = _stream(completion, first, queued)
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        pieces = []
        while not isinstance(event := await queued.get(), End):
            pieces.append(event)
        return JSONResponse(completion.whole("".join(pieces), event) | queued.extra_fields)

    async def _cancel_on_disconnect(self, request: Request, queued: QueuedRequest) -> None:
        await request.receive()  # After the body, the only message left is the disconnect.
        self._queue.cancel(queued)


async def _body(request: Request) -> bytes:
    too_large = ApiError(
        413, "request_too_large", f"A request may have at most {MAX_BODY_BYTES:,} bytes."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, "timeout", f"The body took over {BODY_SECONDS} s to arrive.") from None
    return bytes(body)


async def _stream(
    completion: Completion, event: str | End, queued: QueuedRequest
) -> AsyncIterator[str]:
    """Yields server-sent events. One that begins with a colon is a comment, which clients skip."""

    def data(fields: Json) -> str:
        return f"data: {json.dumps(fields | queued.extra_fields)}\n\n"

    yield data(completion.chunk({"role": "assistant", "content": ""}))
    try:
        while not isinstance(event, End):
            yield data(completion.chunk({"content": event})) if event else ": working\n\n"
            event = await queued.get(HEARTBEAT_SECONDS)
        for chunk in completion.last_chunks(event):
            yield data(chunk)
    except ApiError as error:
        yield data(error.body)
    yield "data: [DONE]\n\n"
