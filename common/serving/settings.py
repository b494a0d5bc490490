"""The flags of a recipe that can serve."""

import ipaddress
import os
import re
from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings

_NEW_KEY = "export RECIPES_API_KEY=$(openssl rand -hex 16)"


@dataclass(frozen=True)
class ServeSettings(RunSettings):
    """Flags of --mode=serve."""

    port: int = flag(8000, "The port. 0 takes any free one.", low=0, high=65535, saved=False)
    listen: str = flag(
        "127.0.0.1", "The address to listen on. Any but loopback needs a key.", saved=False
    )
    api_key: str = flag(
        "", "The key that clients must send. Unset: $RECIPES_API_KEY, if any.", saved=False
    )
    max_queue: int = flag(
        64, "Requests that may wait. More are refused.", low=1, high=1000, saved=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "serve":
            return
        if self.key and not re.fullmatch(r"[!-~]{16,}", self.key):
            raise UserError(
                f"The key must be 16 or more ASCII characters, with no space. Make one: {_NEW_KEY}"
            )
        if not (self.key or is_loopback(self.listen)):
            raise UserError(
                f"--listen={self.listen} lets other machines in, so it needs a key.\n"
                f"Make one with `{_NEW_KEY}`, or give --api_key."
            )

    @property
    def key(self) -> str:
        return self.api_key or os.environ.get("RECIPES_API_KEY", "")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
