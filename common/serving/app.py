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
from common.serving.line import Line, Turn
from common.serving.refusals import Refusal
from common.serving.replies import End
from common.serving.schema import Completion, Json

MOST_BYTES = 256_000  # In a request's body.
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


def build(line: Line, model: Json, key: str) -> Starlette:
    """`model` is the run that answers, as /v1/models lists it."""
    api = _Api(line, model)
    routes = [
        Route("/v1/chat/completions", api.complete, methods=["POST"]),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        *(Route(path, _file(*file)) for path, file in _PAGE.items()),
    ]
    handlers = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse)
    return Starlette(
        routes=routes, middleware=[Middleware(Guard, key)], exception_handlers=handlers
    )


def _file(name: str, kind: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).parent / "page" / name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, media_type=kind, headers=_PAGE_HEADERS)

    return send


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "This server has POST /v1/chat/completions and GET /v1/models."
        error = Refusal(error.status_code, "unknown_url", f"{error.detail}. {known}")
    return error.response() if isinstance(error, Refusal) else Response(status_code=499)


class _Api:
    def __init__(self, line: Line, model: Json):
        self._line, self._model, self._name = line, model, str(model["id"])
        self._watchers: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def show_model(self, request: Request) -> Response:
        self._require_ours(request.path_params["name"])
        return JSONResponse(self._model)

    def _require_ours(self, name: str) -> None:
        if name != self._name:
            message = f"There is no model {name[:200]!r} here. This server has {self._name!r}."
            raise Refusal(404, "model_not_found", message, "model")

    async def complete(self, request: Request) -> Response:
        asked = schema.read(await _body(request))
        self._require_ours(asked.model or self._name)
        turn = self._line.join(asked.question())
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, turn)))
        watcher.add_done_callback(self._watchers.discard)
        completion = Completion(self._name, asked)
        event = await turn.next()  # Until the first token, an error can still have its status.
        if asked.stream:
            events = _server_sent(_chunks(completion, event, turn))
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        pieces = []
        while not isinstance(event, End):
            pieces.append(event)
            event = await turn.next()
        return JSONResponse(completion.whole("".join(pieces), event))

    async def _watch(self, request: Request, turn: Turn) -> None:
        await request.receive()  # After the body, there is only the end of the exchange to come.
        self._line.leave(turn)


async def _body(request: Request) -> bytes:
    too_large = Refusal(
        413, "request_too_large", f"A request may have {MOST_BYTES:,} bytes at most. Send less."
    )
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "timeout", f"The body took over {BODY_SECONDS} s to arrive.") from None
    return bytes(body)


async def _chunks(completion: Completion, event: str | End, turn: Turn) -> AsyncIterator[Json]:
    yield completion.chunk({"role": "assistant", "content": ""})
    while not isinstance(event, End):
        if event:
            yield completion.chunk({"content": event})
        event = await turn.next()
    for chunk in completion.last_chunks(event):
        yield chunk


async def _server_sent(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"
