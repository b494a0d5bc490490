"""Decides who may use the server: whoever has its key, or only its owner if there is no key.

Any page that is open in the owner's browser can also send requests to loopback, as the owner. So
the Host and Origin headers are checked too.
"""

import os
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from common.base import access
from common.serving.schema import ApiError


class Guard:
    def __init__(self, app: ASGIApp, key: str, origins: Collection[str]):
        self._app, self._key, self._origins = app, key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_api = Headers(scope=scope), scope["path"].startswith("/v1/")
        try:
            if not self._key:
                _require_owner(scope, headers)
            if headers.get("origin") not in self._origins:
                _require_same_origin(headers, is_api)
            if self._key and is_api:
                _require_key(headers, self._key)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        await self._app(scope, receive, send)


def _require_owner(scope: Scope, headers: Headers) -> None:
    if not scope["client"] or access.peer_user(scope["server"], scope["client"]) != os.geteuid():
        message = (
            "This server answers only the Unix user who started it. To admit others, start it "
            "with a key in RECIPES_API_KEY."
        )
        raise ApiError(403, "user_not_allowed", message)
    # Another site can point its own host name at 127.0.0.1, but it cannot learn a key that way.
    if not access.is_loopback(re.sub(r":\d+$", "", headers.get("host", "").lower()).strip("[]")):
        message = "Without a key, this server answers only at localhost and 127.0.0.1."
        raise ApiError(403, "host_not_allowed", message)


def _require_same_origin(headers: Headers, is_api: bool) -> None:
    host = headers.get("host", "").lower()
    is_foreign = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
    if is_foreign or (is_api and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
        message = "A page of another site may use this server only if --allow_origin names it."
        raise ApiError(403, "origin_not_allowed", message)


def _require_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    is_right = secrets.compare_digest(given.strip().encode(), key.encode())
    if scheme.lower() != "bearer" or not is_right:
        message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message)
