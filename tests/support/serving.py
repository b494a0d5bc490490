"""A recipe's server, and OpenAI's client for it."""

import contextlib
import re
import subprocess
import sys

import openai

from tests.support import read_until


def url_of(server):
    return re.search(r"http://[^,]+", read_until(server.stderr, "Serving"))[0]


def client_for(url, key="none"):
    """It checks every answer against the API's types."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": 90, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=direct, **options)


@contextlib.contextmanager
def served(recipe, folder, *flags):
    """Yields the process, and a function that sends it a prompt after the messages `before`."""
    command = [sys.executable, "-m", f"recipes.{recipe}", "--mode=serve", "--port=0", *flags]
    pipe = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, f"--model_dir={folder}"], **pipe) as server:
        try:
            create = client_for(url_of(server)).chat.completions.create

            def ask(prompt, before=(), **options):
                messages = [*before, {"role": "user", "content": prompt}]
                return create(model=folder.name, messages=messages, **options)

            yield server, ask
        finally:
            server.kill()
            print(server.stderr.read())  # For pytest to show with a failure.
