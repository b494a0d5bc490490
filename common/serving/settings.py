"""The flags of a recipe that can serve."""

import os
import re
from dataclasses import dataclass
from typing import ClassVar

from common.base import access
from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings

_NEW_KEY = "export RECIPES_API_KEY=$(openssl rand -hex 16)"


@dataclass(frozen=True)
class ServeSettings(RunSettings):
    """Flags of --mode=serve."""

    # A chatbot uses the dialogue flags that other recipes leave out of --help.
    unlisted: ClassVar[tuple[str, ...]] = ()

    port: int = flag(
        8000, "Port to listen on. 0 picks a free port.", low=0, high=65535, saved=False
    )
    listen: str = flag(
        "127.0.0.1",
        "Address to listen on. An address that other hosts can reach needs a key.",
        saved=False,
    )
    api_key: str = flag(
        "",
        "Key that clients must send. Prefer $RECIPES_API_KEY, because other users can see a "
        "command line. Without a key, only your own Unix user can connect.",
        saved=False,
    )
    allow_origin: tuple[str, ...] = flag(
        (),
        "A site whose pages may call the API from a browser, such as http://localhost:3000. It "
        "may be repeated.",
        saved=False,
    )
    max_queue: int = flag(
        64, "Number of requests that may wait. Further requests are refused.",
        low=1, high=1000, saved=False,
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "serve":
            return
        if self.key and not re.fullmatch(r"[!-~]{16,}", self.key):
            raise UserError(
                f"The key must be 16 or more ASCII characters, with no space. Make one: {_NEW_KEY}"
            )
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise UserError(
                    f"--allow_origin={origin} must name one site, with no path or wildcard, as in "
                    "https://chat.example.com or http://localhost:3000."
                )
        if not (self.key or access.is_loopback(self.listen)):
            raise UserError(
                f"--listen={self.listen} lets other machines in, so it needs a key.\n"
                f"Make one with `{_NEW_KEY}`, or give --api_key."
            )

    @property
    def origins(self) -> list[str]:
        """The allowed origins as a browser sends them: in lower case, with no default port."""
        origins = (origin.lower().rstrip("/") for origin in self.allow_origin)
        return [o.removesuffix(":443" if o.startswith("https:") else ":80") for o in origins]

    @property
    def key(self) -> str:
        return self.api_key or os.environ.get("RECIPES_API_KEY", "")
