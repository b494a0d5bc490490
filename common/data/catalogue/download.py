"""Fetching an official file. TFDS's own downloader retries for minutes when there is no network."""

import hashlib
import queue
import threading
from pathlib import Path

import requests

from common.base import atomic

TIMEOUT_SECONDS = 5


class Unavailable(Exception):
    """The message says why, as the end of a sentence."""


def download(url: str, sha256: str, target: Path) -> None:
    if target.exists() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
        return
    try:
        with _open(url) as response:
            response.raise_for_status()
            content = response.content
    except (requests.RequestException, queue.Empty) as error:
        reason = str(error).split(" for url")[0] if isinstance(error, requests.HTTPError) else ""
        raise Unavailable(f"the download failed ({reason or 'no connection'})") from None
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise Unavailable(f"the download has checksum {found[:12]}, not {sha256[:12]}")
    atomic.write(target, content)


def _open(url: str) -> requests.Response:
    """In a thread that can be left behind, because no timeout covers a name lookup."""
    outcome: queue.Queue[requests.Response | requests.RequestException] = queue.Queue()

    def attempt() -> None:
        try:
            outcome.put(requests.get(url, stream=True, timeout=TIMEOUT_SECONDS))
        except requests.RequestException as error:
            outcome.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    result = outcome.get(timeout=2 * TIMEOUT_SECONDS)
    if isinstance(result, Exception):
        raise result
    return result
