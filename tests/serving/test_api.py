"""The real server, asked by OpenAI's own client."""

import contextlib
import http.client
import json
import resource
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests

from tests.support import python, read_until, tiny_llama, wait_until
from tests.support.serving import client_for, served
from tests.support.visitors import OTHER_USER

KEY = "0123456789abcdef"
CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]


@pytest.fixture(scope="module")
def client(shared):
    return client_for(shared.url)


def said(text):
    return [{"role": "user", "content": text}]


def ask(client, text, **options):
    options = {"model": "<i>my run", "messages": said(text), **options}
    return client.chat.completions.create(**options)


def sent(bot, text, **options):
    """A request whose answer is not read yet."""
    connection = http.client.HTTPConnection("127.0.0.1", bot.port, timeout=60)
    connection.request("POST", CHAT, json.dumps({"messages": said(text), **options}))
    return connection


def test_the_run_is_listed_as_a_model(client, shared):
    (model,) = client.models.list()
    assert (model.id, model.owned_by) == (shared.name, "parrot")
    assert client.models.retrieve(shared.name) == model
    with pytest.raises(openai.NotFoundError, match="This server has '<i>my run'") as refusal:
        ask(client, "hi", model="another")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("text", "options", "reply", "reason", "tokens"),
    [
        ("héllo\n\ndata: 🙂\u2028", {}, "héllo\n\ndata: 🙂\u2028", "stop", 21),
        ("", {}, "", "stop", 0),
        ("one two", {"max_tokens": 3}, "one", "length", 3),
        ("a🙂", {"max_completion_tokens": 3}, "a", "length", 3),
        ("x" * 4001, {}, "x" * 4000, "length", 4000),
        ("one two", {"max_tokens": 128_000, "tools": TOOLS}, "one two", "stop", 7),
        ("one two three", {"stop": ["three", "e t"]}, "on", "stop", 5),
        ("one two", {"stop": "two!"}, "one two", "stop", 7),
    ],
    ids=range(8),
)
def test_plain_and_streamed_replies_agree(client, text, options, reply, reason, tokens):
    usage = {"prompt_tokens": len(text), "completion_tokens": tokens}
    usage["total_tokens"] = len(text) + tokens
    whole = ask(client, text, **options)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (reply, reason)
    assert whole.usage.to_dict() == usage

    options = options | {"stream": True, "stream_options": {"include_usage": True}}
    first, *chunks, last, counts = ask(client, text, **options)
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
    assert last.choices[0].finish_reason == reason
    assert (counts.choices, counts.usage.to_dict()) == ([], usage)
    assert first.id == counts.id != whole.id


def test_the_bot_gets_the_whole_conversation_and_the_requests_choices(client, shared):
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": "Be brief."}, *said("Hi")]
    messages += [{"role": "assistant", "content": "Hello"}, *said(parts)]
    defaults = {"n": 1, "presence_penalty": 0.0, "user": "me", "stop": None}
    ask(client, "", messages=messages, temperature=0, top_p=0.5, seed=-1, **defaults)
    question = shared.questions[-1]
    roles = ["system", "user", "assistant", "user"]
    assert question["messages"] == [
        [role, text] for role, text in zip(roles, ["Be brief.", "Hi", "Hello", "a\nb"], strict=True)
    ]
    assert (question["temperature"], question["top_p"], question["seed"]) == (0, 0.5, 2**31 - 1)


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role", "'user'"),
        ({"messages": said([{"type": "image_url"}])}, "messages[0].content[0].type", "'text'"),
        ({"messages": [{"role": "system", "content": "x"}]}, "messages", "the user's"),
        ({"max_tokens": 0}, "max_tokens", "equal to 1"),
        ({"temperature": 3}, "temperature", "equal to 2"),
        ({"n": 2}, "n", "does not support"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice", "only in text"),
        ({"messages": said("refuse"), "stream": True}, "messages", "That is too much."),
    ],
)
def test_a_bad_request_names_its_parameter(client, options, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "hi", **options)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)
    assert words in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", CHAT, b"{", 400),
        ("POST", CHAT, b"[" * 99_999, 400),
        ("POST", CHAT, b"\xff", 400),
        ("POST", CHAT, rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400),
        ("POST", CHAT, iter([b" " * 200_000] * 2), 413),
        ("GET", CHAT, None, 405),
        ("POST", "/v1/completions", b"{}", 404),
    ],
    ids=range(7),
)
def test_what_is_no_request_gets_an_error_body_too(shared, method, path, body, status):
    response = requests.request(method, shared.url + path, data=body, timeout=60)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_too_long_a_chat_is_refused_unless_the_request_allows_truncation(client, shared, stream):
    turn = [*said("q" * 4000), {"role": "assistant", "content": "a" * 4000}]
    messages = [{"role": "system", "content": "Be brief."}, *turn * 4, *said("hi")]
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "", messages=messages, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    reply = ask(client, "", messages=messages, stream=stream, extra_body={"truncation": "auto"})
    assert (list(reply)[-1] if stream else reply).omitted_messages == 4
    assert shared.questions[-1]["messages"] == [[*m.values()] for m in messages[:1] + messages[5:]]


def test_a_client_that_leaves_interrupts_the_reading_of_its_prompt(client, shared):
    before = shared.slow_tokens
    with contextlib.closing(sent(shared, "read forever", stream=True)):
        wait_until(lambda: shared.slow_tokens > before)
    assert ask(client, "next").choices[0].message.content == "next"


def test_a_named_origin_may_call_the_api_and_health_needs_no_key(parrot):
    assert "no path or wildcard" in python(*parrot.command, "--allow_origin=*").stderr
    parrot.start(f"--api_key={KEY}", "--allow_origin=https://Chat.example:443/")
    assert requests.get(f"{parrot.url}/health", timeout=60).json() == {"status": "ok"}
    for origin, key, status in (
        ("https://chat.example", KEY, 200),
        ("https://chat.example", "", 401),
        ("https://chat.example:8", KEY, 403),
    ):
        headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        headers["Authorization"] = f"Bearer {key}"
        response = requests.get(f"{parrot.url}/v1/models", headers=headers, timeout=60)
        assert response.status_code == status
        assert ("access-control-allow-origin" in response.headers) == (status != 403)


@pytest.mark.slow
def test_silent_connections_are_closed_and_block_nobody(parrot):
    parrot.start()
    resource.prlimit(parrot.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        busy = stack.enter_context(contextlib.closing(sent(parrot, "read forever", stream=True)))
        address = ("127.0.0.1", parrot.port)
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(1500)]
        silent[-1].sendall(b"GET / HTTP/1.1\r\nHost: loc")
        assert requests.get(f"{parrot.url}/health", timeout=60).ok
        assert [silent[index].recv(1) for index in (0, -2, -1)] == [b""] * 3
        stream = busy.getresponse()  # It is older than all of those, and still gets heartbeats.
        assert [stream.readline() for _ in range(7)][2::2] == [b": working\n"] * 3
    assert parrot.stop() == ""


def test_a_large_request_is_refused_before_it_is_sent(shared):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", shared.port)) as connection:
        connection.request("POST", CHAT, headers={"Content-Length": str(10**10)})
        response = connection.getresponse()
        assert response.status == 413 and b"256,000 bytes" in response.read()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # As through a tunnel.
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_sites_and_host_names_are_refused(shared, headers, status):
    before, body = len(shared.questions), {"messages": said("hi")}
    response = requests.post(shared.url + CHAT, json=body, headers=headers, timeout=60)
    assert response.status_code == status
    assert len(shared.questions) - before == (status == 200)
    assert "access-control-allow-origin" not in response.headers


def test_it_listens_on_loopback_alone_and_names_a_port_in_use(shared):
    sockets = psutil.Process(shared.process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", shared.port)]
    second = python(*shared.command, f"--port={shared.port}")
    assert second.returncode == 1 and f"Port {shared.port} is in use" in second.stderr
    assert second.stderr.endswith(f" --port={shared.port + 1}\n")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_only_the_owners_unix_user_gets_an_answer(parrot, hosts, address):
    server = hosts[0].python(*parrot.command, f"--listen={address}", "--port=8000")
    read_until(server.stderr, "Serving")
    visit = f"""if True:
        import encodings.idna, http.client, os
        from common.base import access
        owner = http.client.HTTPConnection("{address}", 8000)
        owner.request("GET", "/v1/models")
        print(owner.getresponse().status)
        as_the_owner = {{"X-Forwarded-For": access.host_and_port(*owner.sock.getsockname()[:2])}}
        os.setuid({OTHER_USER})
        for path, headers in (("/", {{}}), ("/v1/models", {{}}), ("/v1/models", as_the_owner)):
            other = http.client.HTTPConnection("{address}", 8000)
            other.request("GET", path, headers=headers)
            print(other.getresponse().status)
    """
    out, err = hosts[0].python("-c", visit).communicate(timeout=60)
    assert out.split() == ["200", "403", "403", "403"], err


def test_listening_on_the_network_needs_a_key(parrot, hosts):
    laptop, desktop = hosts
    command = (*parrot.command, "--listen=0.0.0.0", "--port=8000")
    for flags, message in (([], "needs a key"), (["--api_key=short"], "16 or more")):
        assert message in desktop.python(*command, *flags).communicate(timeout=60)[1]
    server = desktop.start("env", f"RECIPES_API_KEY={KEY}", sys.executable, *command)
    assert "unencrypted" in read_until(server.stderr, "Serving")
    visit = """if True:
        import requests, sys
        for key in sys.argv[2:]:
            print(requests.get(sys.argv[1], headers={"Authorization": key}).status_code)
    """
    keys = ("", "Bearer é", f"Bearer {KEY}0", f"Bearer {KEY}")
    visitor = laptop.python("-c", visit, f"http://{desktop.address}:8000/v1/models", *keys)
    assert visitor.communicate(timeout=60)[0].split() == ["401", "401", "401", "200"]


def test_twenty_clients_each_get_their_own_answer(client):
    def one(index):
        text = f"client {index} " * 9
        if index % 2:
            return ask(client, text).choices[0].message.content == text
        chunks = ask(client, text, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(one, range(20))) == [True] * 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_costs_no_more(parrot, stream):
    parrot.start("--max_queue=1")
    client = client_for(parrot.url)
    active = sent(parrot, "slowly", stream=stream)
    wait_until(lambda: parrot.slow_tokens)
    queued = sent(parrot, "never asked", stream=stream)
    client.models.list()  # By its answer, the server has read what came before.
    with pytest.raises(openai.RateLimitError, match="max_queue=1") as refusal:
        ask(client, "one too many")
    assert refusal.value.response.headers["retry-after"] == "1"
    queued.close()
    active.close()
    client.models.list()
    assert ask(client, "next").choices[0].message.content == "next"
    assert [question["messages"][0][1] for question in parrot.questions] == ["slowly", "next"]
    assert parrot.slow_tokens < 2000  # Of 4,000.
    assert parrot.stop() == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_fault_in_the_model_costs_one_reply_and_a_signal_ends_the_rest(parrot, number):
    client = client_for(parrot.start(f"--api_key={KEY}").url, KEY)
    with pytest.raises(openai.AuthenticationError):
        ask(client_for(parrot.url), "hi")
    with pytest.raises(openai.InternalServerError) as failure:
        ask(client, "a\0")
    assert "secret" not in failure.value.message
    with pytest.raises(openai.APIError, match="The model failed"):
        list(ask(client, "a\0", stream=True))

    chunks = ask(client, "slowly", stream=True)
    parrot.process.send_signal(number)
    with pytest.raises(openai.APIError, match="The server is stopping"):
        list(chunks)
    assert parrot.process.wait(60) == 128 + number
    assert parrot.stop().count("RuntimeError: a secret cause") == 2


@pytest.mark.slow
def test_a_pretrained_model_is_served_with_no_run_folder(tmp_path):
    flags = "--checkpoint=base", f"--pretrained={tiny_llama.write(tmp_path / 'llama')}"
    with served("finetune", tmp_path / "run", *flags) as (_, ask):
        assert ask("Hi", max_tokens=1, tools=TOOLS).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError) as refusal:
            ask("long " * 10_000)
    assert refusal.value.code == "context_length_exceeded" and not (tmp_path / "run").exists()
