"""Fetching an official file. TFDS's own downloader retries for minutes when there is no network."""

from pathlib import Path

import pooch
import requests

from common.base.errors import UserError

TIMEOUT_SECONDS = 5

pooch.get_logger().setLevel("WARNING")


class Unavailable(Exception):
    """The data cannot be obtained. The message gives the reason, as the end of a sentence."""


def download(url: str, sha256: str, target: Path) -> None:
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    try:
        pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent, downloader=downloader)
    except requests.HTTPError as error:
        raise Unavailable(f"the download failed ({str(error).split(' for url')[0]})") from None
    except requests.RequestException:
        raise Unavailable("the download failed (no connection)") from None
    except ValueError:
        raise UserError(
            f"The download from {url} does not have the expected checksum ({sha256[:12]}), so it "
            "was discarded. A proxy or a login page may have answered instead.\n"
            "Try again on another network, or pass --data=builtin to train on the built-in data."
        ) from None
