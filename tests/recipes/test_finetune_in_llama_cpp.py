"""GGUF exports in the real llama.cpp and Ollama, from the folders in LLAMA_CPP or the PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from scipy.special import log_softmax

from common.data import Message
from tests.support import tiny_llama, wait_until
from tests.support.tuned import MESSAGES, Tuned, as_json, default_model

pytestmark = pytest.mark.transformers

SYSTEM = 'You are "Zoë". Be brief.'
CHATS = [
    [Message("user", "What is the capital of France?")],
    [Message("system", "You are a teacher."), Message("user", "What is 12 + 30?")],
    [*MESSAGES[1:3], Message("user", "Which planet is the largest?")],
]
# Runs in a network namespace of its own, so that Ollama's server can reach nothing else.
IN_OLLAMA = """
import json, subprocess, sys, time, urllib.request
ollama, chats = sys.argv[1], json.loads(sys.argv[2])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
subprocess.Popen([ollama, "serve"], stdout=sys.stderr)
while subprocess.run([ollama, "list"], capture_output=True).returncode:
    time.sleep(0.2)
subprocess.run([ollama, "create", "tuned"], stdout=sys.stderr, check=True)
for chat in chats:
    body = {"model": "tuned", "messages": chat, "stream": False, "options": {"num_thread": 1}}
    answer = urllib.request.urlopen("http://127.0.0.1:11434/api/chat", json.dumps(body).encode())
    print(answer.read().decode())
"""


def program(name):
    found = shutil.which(name, path=os.environ.get("LLAMA_CPP")) or shutil.which(name)
    return found or pytest.skip(f"{name} is neither in the folders of LLAMA_CPP nor on the PATH")


@contextlib.contextmanager
def llama_server(export):
    """Yields a function that sends a request to the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "512", "--threads", "1"
    command = program("llama-server"), "--model", export / "model.gguf", "--jinja", *options
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with direct.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            return post("tokenize", content="a")

    with subprocess.Popen(command) as server:
        try:
            wait_until(is_ready)
            yield post
        finally:
            server.kill()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The export of a changed SmolLM2, and our prompt length and reply for each chat."""
    program("llama-server")
    tuned = Tuned(default_model(), change=0.002, system=SYSTEM, xla=True, max_tokens=8)
    lengths = [tuned.bot.stream(chat, tuned.settings).prompt_tokens for chat in CHATS]
    ours = list(zip(lengths, map(tuned.reply, CHATS), strict=True))
    return tuned.export(tmp_path_factory.mktemp("gguf"), "gguf"), ours


def test_llama_cpp_gives_our_greedy_replies(real):
    export, ours = real
    with llama_server(export) as post:
        answers = [post("v1/chat/completions", messages=as_json(c), max_tokens=8) for c in CHATS]
    replies = [answer["choices"][0]["message"]["content"] for answer in answers]
    assert [(a["usage"]["prompt_tokens"], r) for a, r in zip(answers, replies, strict=True)] == ours
    assert (export / "model.gguf").stat().st_size < 150e6  # About a byte per weight.


def test_ollama_gives_our_greedy_replies(real, tmp_path):
    export, ours = real
    isolated = "unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"
    if subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("network namespaces are not allowed here")
    chats = json.dumps([as_json(chat) for chat in CHATS])
    command = *isolated, sys.executable, "-c", IN_OLLAMA, program("ollama"), chats
    environ = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    printed = subprocess.check_output(command, cwd=export, env=environ, timeout=240)
    answers = map(json.loads, printed.splitlines())
    assert [(a["prompt_eval_count"], a["message"]["content"]) for a in answers] == ours


@pytest.mark.parametrize("family", tiny_llama.FAMILIES)
def test_each_family_has_our_tokens_and_probabilities(tmp_path, family):
    folder, changes = tmp_path / "base", tiny_llama.FAMILIES[family]
    if family == "mistral":
        tiny_llama.write_like_llama_2(folder, {}, **changes | {"sliding_window": None})
    elif family == "llama":
        tiny_llama.write_like_llama_2(folder, {"legacy": False})
    else:
        tiny_llama.write_with_merges(folder, **changes)
    tuned = Tuned(folder, system=MESSAGES[0].content)
    ids = tuned.format.prompt(MESSAGES)
    with llama_server(tuned.export(tmp_path / "out", "gguf")) as post:
        text = post("apply-template", messages=as_json(MESSAGES[1:]))["prompt"]
        assert post("tokenize", content=text, add_special=True)["tokens"] == ids
        # Only a whole character is reported, so the grammar asks for a letter.
        answer = post("completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    ours = log_softmax(tuned.logits(ids)[-1])[[each["id"] for each in likeliest]]
    np.testing.assert_allclose([each["logprob"] for each in likeliest], ours, atol=0.15)
