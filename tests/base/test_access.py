from tests.support.visitors import OTHER_USER

WHO_CONNECTS = f"""if True:
    import encodings.idna, os, socket
    from common.base import access

    def visit(listener, family, host, user, stays=True):
        os.seteuid(user)
        client = socket.socket(family)
        os.seteuid(0)
        client.connect((host, listener.getsockname()[1]))
        connection, theirs = listener.accept()
        if not stays:
            client.close()
        print(access.peer_user(connection.getsockname()[:2], theirs[:2]))

    print(access.can_identify_users())
    V4, V6 = socket.AF_INET, socket.AF_INET6
    for address, family, host in [
        ("127.0.0.1", V4, "127.0.0.1"),
        ("127.0.0.1", V6, "::ffff:127.0.0.1"),
        ("", V4, "127.0.0.2"),
        ("::1", V6, "::1"),
    ]:
        listener = access.listen(address, 0)
        visit(listener, family, host, 0)
        visit(listener, family, host, {OTHER_USER})
        visit(listener, family, host, {OTHER_USER}, stays=False)  # Linux may list it as root's.
"""


def test_the_connecting_user_is_known_in_each_address_family(hosts):
    out, err = hosts[0].python("-c", WHO_CONNECTS).communicate(timeout=60)
    assert out.split() == ["True", *["0", str(OTHER_USER), "None"] * 4], err
