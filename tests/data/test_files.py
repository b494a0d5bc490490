import gzip
import io
import shutil
import tarfile
import zipfile

import pytest
from hypothesis import given, strategies as st

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.files import archives, limits, text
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


SAVED = {
    **{codec: TEXT.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16", "utf-32")},
    **{codec: f"\ufeff{TEXT}".encode(codec) for codec in ("utf-16-be", "utf-32-be")},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "text.GZ": gzip.compress(TEXT.encode("utf-16")),
    "from macOS.zip": zipped(**{"a/b.txt": TEXT, "__MACOSX/a/._b.txt": "junk"}),
    "gzip inside.zip": zipped(**{"b.txt.gz": gzip.compress(TEXT.encode())}),
    "climbs out.zip": zipped(**{"../outside.txt": TEXT}),
    "climbs out.tgz": tarred(TEXT.encode()),
}


@pytest.mark.parametrize("encoding", ["", "cp1250"])
@pytest.mark.parametrize("name", SAVED)
def test_unicode_reads_the_same_whatever_the_flag_and_writes_nothing(tmp_path, name, encoding):
    path = tmp_path / "mes données" / name
    path.parent.mkdir()
    path.write_bytes(SAVED[name])
    assert read_text(path, encoding) == TEXT
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


@pytest.mark.parametrize("form", ["folder", "zip", "gztar"])
def test_a_folder_is_its_text_files_in_order_and_names_the_rest(tmp_path, capsys, form):
    folder = tmp_path / "in"
    (folder / ".git").mkdir(parents=True)
    files = {"b.txt": b"two", "a.txt": b"one\n", "c.png": b"\x89\0\1", ".x": b"y", ".git/z": b"z"}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    source = folder if form == "folder" else shutil.make_archive(tmp_path / "all", form, folder)
    assert read_text(source) == "one\ntwo\n"
    said = capsys.readouterr().err
    assert all(f"/{name}, which" in said for name in ("c.png", ".x", ".git"))


@pytest.mark.parametrize("form", ["folder", "tar"])
def test_links_that_are_not_followed_are_named(tmp_path, capsys, form):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.txt").write_text("one\n")
    (folder / "broken").symlink_to("nowhere")
    (folder / "loop").symlink_to(folder)
    source = folder if form == "folder" else shutil.make_archive(tmp_path / "all", form, folder)
    assert read_text(source) == "one\n"
    said = capsys.readouterr().err
    assert "broken" in said and "loop" in said


@pytest.mark.parametrize("codec", ["cp1252", "utf-16-le"])
def test_text_in_another_encoding_is_never_skipped_in_a_folder(tmp_path, codec):
    (tmp_path / "a.txt").write_text("Zoë\n")
    (tmp_path / "b.txt").write_bytes(TEXT.encode(codec))
    with pytest.raises(UserError, match=rf"(?s)b\.txt.*--encoding={codec}"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f", b"", "holds no text"),
        ("f", bytes(range(256)), "binary"),
        ("f", "miasto\rKielce\rŁódź\r".encode("cp1250"), "line 3: .*\n.*--encoding=cp1252"),
        ("f", b"12;3.50\n" * 200_000 + b"caf\xe9", "line 200001: .*\n.*--encoding"),
        ("f", "Zoë\n".encode() + b"Zo\xeb", "line 2: .*\n.*--encoding"),
        ("f", "ab\ncd".encode("utf-16")[:-1], "line 2: .*byte-order mark"),
        ("f", zipped(a="text"), "give it its suffix"),
        ("f.gz", gzip.compress(b"text" * 999)[:-9], "damaged"),
        ("f.zip", zipped(a="text")[:-9], "damaged"),
        ("f.docx", zipped(**{"[Content_Types].xml": ""}), "office document"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "pack"),
    [("f.gz", gzip.compress), ("f.tar.gz", tarred), ("f.zip", lambda content: zipped(a=content))],
)
def test_an_archive_beyond_the_limit_is_refused(tmp_path, monkeypatch, name, pack):
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 10_000)
    (tmp_path / name).write_bytes(pack(b"a" * 20_000))
    with pytest.raises(UserError, match="expands to more than"):
        read_text(tmp_path / name)


def test_a_zip_that_python_cannot_decompress_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "f.zip", "w") as archive:
        archive.writestr("a.txt", TEXT)
        archive.getinfo("a.txt").compress_type = 9  # Deflate64.
    with pytest.raises(UserError, match="compression method"):
        read_text(tmp_path / "f.zip")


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
    [
        ("Мороз и солнце\n", "cp1251"),
        ("Łódź, Gdańsk\n", "cp1250"),
        ("こんにちは\n", "shift-jis"),
        ("Zoë\n", "mac_roman"),
        ("Zoë\n", "cp437"),
        ("Plain\n", "utf-16-be"),
    ],
)
def test_a_named_encoding_reaches_into_archives(tmp_path, content, codec):
    (tmp_path / "f.zip").write_bytes(zipped(a=content.encode(codec)))
    assert read_text(tmp_path / "f.zip", codec) == content
    with pytest.raises(UserError, match="--encoding"):
        read_text(tmp_path / "f.zip")


def test_cp1252_reads_every_byte_as_windows_does(tmp_path):
    (tmp_path / "f").write_bytes(b"\x80 \x9d\n")
    assert read_text(tmp_path / "f", "windows-1252") == "\u20ac \x9d\n"


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused_at_once(name):
    with pytest.raises(UserError, match=f"--encoding={name} is unknown"):
        DataSettings(encoding=name)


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
