"""OpenAI's chat completions format: requests, responses and errors."""

import secrets
import time
import uuid
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.responses import JSONResponse

from common.data.messages import Message
from common.serving.replies import MAX_REPLY_TOKENS, End, Question

Json = dict[str, object]
_Tokens = Annotated[int, Field(ge=1), AfterValidator(lambda n: min(n, MAX_REPLY_TOKENS))]
_Stop = Annotated[str, Field(min_length=1, max_length=200)]

# Ignoring one of these fields would give a different reply, so only its default is accepted.
_UNSUPPORTED: Json = {
    "n": 1,
    "logprobs": False,
    "logit_bias": {},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


class ApiError(Exception):
    """An error, with the status and the body that OpenAI's clients expect."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None):
        super().__init__(message)
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        self.status = status
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.body: Json = {"error": error}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Text]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> Message:
        text = "\n".join(part.text for part in self.content)
        return Message("system" if self.role == "developer" else self.role, text)


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[_Stop] | None = Field(None, max_length=4)
    truncation: Literal["auto", "disabled"] | None = None  # As in OpenAI's Responses API.

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def question(self) -> Question:
        return Question(
            [message.plain() for message in self.messages],
            secrets.randbits(31) if self.seed is None else self.seed % 2**31,
            self.temperature,
            self.top_p,
            self.max_completion_tokens or self.max_tokens,
            self.stop or (),
            self.truncation == "auto",
        )


def read(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:]
        code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
        raise ApiError(400, code, f"{path or 'The body'}: {error['msg']}.", path or None) from None
    for name, default in _UNSUPPORTED.items():
        if getattr(request, name, None) not in (None, default):
            message = f"This server does not support {name}. Leave it out."
            raise ApiError(400, "unsupported_parameter", message, name)
    for name in ("tool_choice", "function_call"):  # Tools that are only offered are ignored.
        if getattr(request, name, None) not in (None, "auto", "none"):
            message = f'This model answers only in text, so {name} must be "auto" or "none".'
            raise ApiError(400, "unsupported_parameter", message, name)
    if request.messages[-1].role != "user":
        raise ApiError(400, "invalid_value", "The last message must be the user's.", "messages")
    return request


class Completion:
    """Formats one reply, either whole or as a stream of chunks."""

    def __init__(self, model: str, request: ChatRequest):
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)

    def whole(self, text: str, end: End) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": end.reason}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(end),
        }

    def chunk(self, delta: dict[str, str], reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **usage}

    def last_chunks(self, end: End) -> list[Json]:
        last = self.chunk({}, end.reason)
        usage = last | {"choices": [], "usage": _usage(end)}
        return [last, usage] if self._streams_usage else [last]


def _usage(end: End) -> dict[str, int]:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.completion_tokens,
        "total_tokens": end.prompt_tokens + end.completion_tokens,
    }
