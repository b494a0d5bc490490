import functools
import hashlib
import http.server
import re
import shutil
import socket
import sys
import threading
from dataclasses import replace

import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data.catalogue import download, standard
from common.data.dialogues.loading import load_pairs
from common.data.tables.loading import TableSettings, load_tables
from common.data.tables.synthetic import synthetic_census
from common.data.text.loading import load_text
from tests.support import results


@pytest.fixture
def raw(tmp_path):
    """Small files in the layout and the formats of the real ones."""
    census, cornell = tmp_path / "raw/census", tmp_path / "raw/cornell"
    census.mkdir(parents=True)
    cornell.mkdir()
    rows = [", ".join(map(str, row)) for row in zip(*synthetic_census(70).values(), strict=True)]
    (census / "adult.data").write_text("\n".join(rows[:50]))
    (census / "adult.test").write_text("|1x3 Cross validator\n" + ".\n".join(rows[50:]) + ".\n")
    lines = (f"L{i}|u0|m{i // 2}|A|Line {i} of film {i // 2}\n" for i in range(44))
    talks = (f"u0|u1|m{m}|['L{2 * m}', 'L{2 * m + 1}']\n" for m in range(22))
    for name, text in zip(standard.CORNELL.files, (lines, talks), strict=True):
        (cornell / name).write_text("".join(text).replace("|", " +++$+++ "))
    return tmp_path / "raw"


@pytest.fixture
def served(raw, monkeypatch):
    """Points the official addresses at a loopback server. Returns the paths requested."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            asked.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=raw))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, folder in (("ADULT", "census"), ("CORNELL", "cornell")):
        shutil.make_archive(raw / folder, "zip", raw, folder)
        sha256 = hashlib.sha256((raw / f"{folder}.zip").read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{folder}.zip"
        monkeypatch.setattr(
            standard, name, replace(getattr(standard, name), url=url, sha256=sha256)
        )
    yield asked
    server.shutdown()
    server.server_close()


def test_a_download_happens_once(served, capsys):
    first, second = load_tables(TableSettings()), load_tables(TableSettings())
    assert served == ["/census.zip"]
    assert (first.name, len(first.train), len(first.validation)) == ("UCI Adult", 45, 5)
    assert set(first.test.categories("income_bracket")) == {"<=50k", ">50k"}
    assert first.fingerprint == second.fingerprint
    assert capsys.readouterr().out == ""


def test_cornell_is_split_by_film_from_any_source(served, raw):
    pairs = load_pairs(RunSettings())
    assert [reply for _, reply in pairs.test] == ["Line 1 of film 0", "Line 41 of film 20"]
    assert [reply for _, reply in pairs.validation] == ["Line 3 of film 1", "Line 43 of film 21"]
    assert load_pairs(RunSettings(data=str(raw / "cornell.zip"))).fingerprint == pairs.fingerprint


def test_raw_files_come_before_a_download(served, raw, monkeypatch):
    monkeypatch.setenv("RECIPES_RAW_DATA", str(raw))
    cached = load_tables(TableSettings())
    assert (cached.name, served) == ("UCI Adult", [])
    assert (
        load_tables(TableSettings(data_dir=str(raw / "census"))).fingerprint == cached.fingerprint
    )


def test_a_wrong_checksum_is_an_error_and_is_kept_out_of_the_cache(served, monkeypatch):
    monkeypatch.setattr(standard, "ADULT", replace(standard.ADULT, sha256="0" * 64))
    for _ in range(2):
        with pytest.raises(UserError, match="checksum"):
            load_tables(TableSettings())
    assert len(served) == 2


def test_a_scheduler_job_never_falls_back(served, raw, monkeypatch):
    (raw / "census.zip").unlink()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(UserError, match=r"404(.|\n)*make fetch-data"):
        load_tables(TableSettings())


def test_a_server_that_never_answers_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(download.Unavailable):
        download.download(f"http://127.0.0.1:{silent.getsockname()[1]}/", "", tmp_path / "f")


def test_once_the_real_data_is_there_the_same_command_trains_on_it(served, raw, recipe, tmp_path):
    flags = ("census", f"--model_dir={tmp_path}/run", "--train_steps=1", "--hidden_units=4")
    published = (raw / "census.zip").rename(raw / "later.zip")
    assert "RECIPES_RAW_DATA=DIR" in recipe(*flags).err
    assert "synthetic" in results(tmp_path / "run")["data"]
    published.rename(raw / "census.zip")
    recipe(*flags)
    assert results(tmp_path / "run")["data"] == "UCI Adult"
    kept = recipe("census", "--mode=eval", f"--model_dir={tmp_path}/run-builtin").json
    assert kept["loss"] == pytest.approx(results(tmp_path / "run-builtin")["test"]["loss"])


def test_tiny_shakespeare_by_download_and_by_name(served, raw, real_data, monkeypatch):
    shutil.copy(real_data / "shakespeare/input.txt", raw)
    url = standard.ADULT.url.replace("census.zip", "input.txt")
    monkeypatch.setattr(standard, "SHAKESPEARE", replace(standard.SHAKESPEARE, url=url))
    text = load_text(RunSettings())
    assert (len(text.train), len(text.validation), len(text.test)) == (1_003_854, 55_770, 55_770)
    for data in ("tfds:tiny_shakespeare", str(raw / "input.txt")):
        assert load_text(RunSettings(data=data)).fingerprint == text.fingerprint


def test_any_prepared_tfds_set_with_text_can_be_read(served):
    load_tables(TableSettings())
    assert "Private" in load_text(RunSettings(data="tfds:adult_census")).train
    with pytest.raises(UserError, match="Cannot load tfds:no_such_set"):
        load_text(RunSettings(data="tfds:no_such_set"))


@pytest.mark.slow
def test_with_no_network_it_trains_and_looks_for_nothing_else(hosts, tmp_path):
    """The namespace has no route out. strace sees native code's connections as well as Python's."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    trace = ["strace", "--seccomp-bpf", "-f", "-e", "trace=connect", "-o", tmp_path / "trace"]
    flags = ["--train_steps=1", "--rnn_units=8", "--noxla", f"--model_dir={tmp_path}/run"]
    run = hosts[0].start(*trace, sys.executable, "-m", "recipes.shakespeare", *flags)
    assert "Training on built-in data" in run.communicate(timeout=120)[1]
    assert "built-in" in results(tmp_path / "run")["data"]
    calls = (tmp_path / "trace").read_text()
    assert "exited with 0" in calls
    assert set(re.findall(r"port=htons\((\d+)\)", calls)) <= {"53"}  # Only the name lookup.
