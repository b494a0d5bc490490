"""The routes: OpenAI's API under /v1, and the chat page at /."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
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

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build(queue: RequestQueue, model: Json, key: str) -> Starlette:
    """`model` describes the run that answers, in the format of /v1/models."""
    api = _Api(queue, model)
    routes = [
        Route("/v1/chat/completions", api.complete, methods=["POST"]),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        *(Route(path, _file(*file)) for path, file in _PAGE.items()),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response)
    return Starlette(
        routes=routes, middleware=[Middleware(Guard, key)], exception_handlers=handlers
    )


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
        self._watchers.add(
            watcher := asyncio.create_task(self._cancel_on_disconnect(request, queued))
        )
        watcher.add_done_callback(self._watchers.discard)
        completion = Completion(self._name, chat)
        event = await queued.get()  # Before the first token, an error can still set the status.
        if chat.stream:
            events = _server_sent(_chunks(completion, event, queued))
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        pieces = []
        while not isinstance(event, End):
            pieces.append(event)
            event = await queued.get()
        return JSONResponse(completion.whole("".join(pieces), event))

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


async def _chunks(
    completion: Completion, event: str | End, queued: QueuedRequest
) -> AsyncIterator[Json]:
    yield completion.chunk({"role": "assistant", "content": ""})
    while not isinstance(event, End):
        if event:
            yield completion.chunk({"content": event})
        event = await queued.get()
    for chunk in completion.last_chunks(event):
        yield chunk


async def _server_sent(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"
