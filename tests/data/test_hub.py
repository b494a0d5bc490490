"""Downloads from a mock of the Hugging Face hub, which runs on this machine."""

import errno
import hashlib
import http.server
import json
import os
import threading
import time

import huggingface_hub
import pytest
from huggingface_hub import constants

from common import UserError
from common.data import Pretrained
from tests.support import tiny_llama

REVISION = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder`. `server.fault` is the end of a path, and a status or "cut"."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], sorted(self.server.folder.iterdir())
        ending, fault = self.server.fault
        fault = fault if path.endswith(ending) else None
        if "/tree/" in path:
            entries = [{"path": f.name, "size": f.stat().st_size, "oid": "b" * 40} for f in files]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in files]
            body = json.dumps({"id": "some/model", "sha": REVISION, "siblings": siblings}).encode()
        else:
            body = (self.server.folder / path.rpartition("/")[2]).read_bytes()
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and fault != "cut":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fault = tiny_llama.write(tmp_path / "published"), ("", None)
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        changes = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        changes |= {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache")}
        changes |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in changes.items():
            monkeypatch.setattr(constants, name, value)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The library waits to retry.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def opened():
    return Pretrained("some/model", Pretrained.identify("some/model"))


def test_an_export_has_the_published_sentencepiece_file(hub, tmp_path):
    (hub.folder / "tokenizer.model").write_text("pieces")
    base = opened()
    assert (base.save(base.weights, tmp_path / "out") / "tokenizer.model").read_text() == "pieces"


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "answers 401 .*hf auth login"),
        (403, "answers 403 Forbidden.*gated"),
        (429, "answers 429 Too Many Requests.*Wait"),
        (503, "answers 503 .*later"),
        ("cut", "download of some/model failed .*again"),
    ],
)
def test_the_hubs_own_error_is_reported_and_a_retry_works(hub, file, fault, message):
    hub.fault = file, fault
    with pytest.raises(UserError, match=f"(?s){message}"):
        opened()
    hub.fault = "", None
    assert opened().record["revision"] == REVISION


def test_a_full_cache_is_named(hub, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(UserError, match=r"(?s)cache: No space left.*HF_HOME"):
        opened()
