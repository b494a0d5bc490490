import gzip
import io
import tarfile
import zipfile

import pytest
from hypothesis import given, strategies as st

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.files import archives, text
from common.data.files.text import read_text

TEXT = "It\u2019s the CAF\u00c9\u2019S rule \u2013 no\u00adthing more.\n\nZoë agreed.\n"


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(content):
    buffer, member = io.BytesIO(), tarfile.TarInfo("../outside.txt")
    member.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


CODECS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAVED = {
    **{codec: TEXT.encode(codec) for codec in CODECS},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "one stray byte": TEXT.encode().replace("ë".encode(), b"\xeb"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "zip": zipped(**{"a/b.txt": TEXT, "__MACOSX/a/._b.txt": "junk"}),
    "zip that climbs out": zipped(**{"../outside.txt": TEXT}),
    "tar that climbs out": tarred(TEXT.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_way_of_saving_reads_the_same_and_writes_nothing(tmp_path, how):
    path = tmp_path / "mes données" / "le texte"
    path.parent.mkdir()
    path.write_bytes(SAVED[how])
    assert read_text(path) == TEXT
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_a_folder_is_its_text_files_in_order(tmp_path, capsys):
    for name, content in {
        "b.txt": b"two",
        "a.txt": b"one\n",
        "c.png": b"\x89\0\1",
        ".x": b"y",
    }.items():
        (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path) == "one\ntwo\n"
    assert "c.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (bytes(range(256)), "binary"),
        (
            ("ok\n" + "Мороз и солнце, день чудесный. " * 9).encode("cp1251"),
            "not UTF-8.*\n.*--encoding=cp1251",
        ),
        (gzip.compress(b"text" * 999)[:-9], "damaged"),
        (zipped(a="text")[:-9], "damaged"),
        (zipped(**{"[Content_Types].xml": ""}), "office document"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "f")


@pytest.mark.parametrize("pack", [gzip.compress, tarred, lambda content: zipped(a=content)])
def test_an_archive_beyond_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
    (tmp_path / "f").write_bytes(pack(b"a" * 20_000))
    with pytest.raises(UserError, match="unpacks to more than"):
        read_text(tmp_path / "f")


def test_only_records_have_a_longest_line(tmp_path):
    (tmp_path / "f").write_text("ok\n" + "x" * (text.MAX_LINE + 1))
    assert len(read_text(tmp_path / "f")) == text.MAX_LINE + 5
    with pytest.raises(UserError, match="line 2: longer than"):
        list(text.lines(archives.files_in(tmp_path / "f")[0]))


@given(
    st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_lines_come_back(lines, codec, end):
    file = archives.File("f", lambda: io.BytesIO(end.join(lines).encode(codec)))
    assert list(text.lines(file)) == lines


@pytest.mark.parametrize(
    ("content", "codec"),
    [("Мороз и солнце\n", "cp1251"), ("Zażółć gęślą\n", "cp1250"), ("こんにちは\n", "shift-jis")],
)
def test_a_named_encoding_reaches_into_archives(tmp_path, content, codec):
    (tmp_path / "f").write_bytes(zipped(a=content.encode(codec)))
    assert read_text(tmp_path / "f", codec) == content
    with pytest.raises(UserError, match=r"is not utf-8 .* another --encoding"):
        read_text(tmp_path / "f", "utf-8")


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused_at_once(name):
    with pytest.raises(UserError, match=f"--encoding={name} is unknown"):
        DataSettings(encoding=name)


@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "utf-16-le"])
def test_a_first_accent_far_into_the_file_is_read(tmp_path, codec):
    content = "12;3.50\n" * 200_000 + "CAF\u00c9\u2019S;5 \u20ac, Zo\u00eb\n"
    (tmp_path / "f").write_bytes(content.encode(codec))
    assert read_text(tmp_path / "f").endswith(content[-40:])


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz"])
def test_a_compressed_tar_is_gone_through_once(tmp_path, kind):
    path = tmp_path / f"f.tar.{kind}"
    with tarfile.open(path, f"w:{kind}") as archive:
        for i in reversed(range(100)):
            member = tarfile.TarInfo(f"{i:02}")
            member.size = 2
            archive.addfile(member, io.BytesIO(b"%02d" % i))
    files = archives.files_in(path)
    path.write_bytes(b"")  # Nothing goes back to it.
    assert [text.first_line(file) for file in files] == [f"{i:02}" for i in range(100)]
