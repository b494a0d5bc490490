"""Who may ask. Any page that the user's browser has open can send requests to loopback."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from common.serving.refusals import Refusal
from common.serving.settings import is_loopback


class Guard:
    def __init__(self, app: ASGIApp, key: str):
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._objection(Headers(scope=scope), scope["path"].startswith("/v1/"))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _objection(self, headers: Headers, is_api: bool) -> Refusal | None:
        host = headers.get("host", "").lower()
        # Another site can point its own name at 127.0.0.1, but it cannot learn a key that way.
        if not self._key and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            message = "Without a key, this server answers only to localhost and 127.0.0.1."
            return Refusal(403, "host_not_allowed", message)
        is_foreign = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
        if is_foreign or (is_api and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
            return Refusal(403, "origin_not_allowed", "Other sites' pages may not use this server.")
        if self._key and is_api and not self._has_key(headers.get("authorization", "")):
            message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return Refusal(401, "invalid_api_key", message)
        return None

    def _has_key(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        matches = secrets.compare_digest(key.strip().encode(), self._key.encode())
        return scheme.lower() == "bearer" and matches
