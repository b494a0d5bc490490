import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.base.errors import UserError
from common.hardware.remote import keys, protocol
from common.hardware.remote.streams import Stream


@pytest.fixture(autouse=True)
def config_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_processes_that_start_together_get_one_private_key():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: keys.load(), range(8)))) == 1
    assert list(keys.key_file().parent.iterdir()) == [keys.key_file()]
    assert keys.key_file().stat().st_mode & 0o777 == 0o600


def test_a_key_that_others_can_read_or_guess_is_refused(monkeypatch):
    keys.load()
    keys.key_file().chmod(0o644)
    with pytest.raises(UserError, match="Other users"):
        keys.load()
    monkeypatch.setenv("RECIPES_NETWORK_KEY", "short")
    with pytest.raises(UserError, match="16 or more"):
        keys.load()


@pytest.mark.parametrize(
    ("key", "scope", "admitted"), [("k", "job", True), ("x", "job", False), ("k", "other", False)]
)
def test_the_handshake_needs_the_same_key_and_scope(key, scope, admitted):
    def client(connection):
        with connection:
            try:
                keys.prove(connection, protocol.receive(connection)["challenge"], key, scope)
            except keys.WrongKey:
                return False
        return True

    async def both_ends():
        ours, theirs = socket.socketpair()
        stream = Stream(*await asyncio.open_connection(sock=ours))
        server = keys.verify(stream, "k", "job")
        results = await asyncio.gather(server, asyncio.to_thread(client, theirs))
        stream.writer.close()
        return results

    assert asyncio.run(both_ends()) == [admitted, admitted]


def test_a_listener_without_the_key_is_not_trusted():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(keys.WrongKey):
        theirs.sendall(protocol.encode(proof="0" * 64))
        keys.prove(ours, "challenge", "k")
