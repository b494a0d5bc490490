import itertools
import json
import math
import os
import re
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import psutil
import pytest

from common import UserError, devices, tf
from common.base import host_memory
from common.data import UNSCORED, Chat, ChatFormat, Message, Pretrained, PretrainedBot, scoring_rows
from common.data.pretrained import forgetting
from common.data.pretrained.generation import TokenGenerator
from common.hardware.graphs import graph_of
from recipes import finetune
from tests.support import (
    ROOT,
    assert_same_losses,
    assert_same_values,
    contents,
    newest_values,
    read_until,
    results,
    tiny_llama,
)
from tests.support.serving import served
from tests.support.tuned import Tuned, opened

# The answer to "And?" depends on the turn before it.
TALKS = (
    "User: Tea?\nBot: Hot.\nUser: And?\nBot: Milk.\n\nUser: Jam?\nBot: Red.\nUser: And?\nBot: Zoë\n"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny_llama.write(tmp_path_factory.mktemp("llama"))
    (folder / "talks.txt").write_text(TALKS, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def train(recipe, base):
    def run(folder, *flags, status=0):
        sizes = "--max_length=48", "--rank=8", "--learning_rate=0.005", "--max_tokens=8"
        paths = f"--pretrained={base}", f"--data={base}/talks.txt", f"--model_dir={folder}"
        return recipe("finetune", *sizes, *paths, "--train_steps=80", *flags, status=status)

    return run


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    train(folder)
    return folder


@pytest.fixture(scope="module")
def bot(base):
    settings = finetune.Settings(max_tokens=6)
    pretrained = Pretrained(str(base), Pretrained.identify(str(base)))
    hardware = devices.Hardware(tf.distribute.get_strategy(), ("CPU:0",), ("CPU:0",))
    model = finetune.Llama(pretrained, settings)
    format = pretrained.chat_format
    return model, PretrainedBot(model, finetune.reply_loss, format, settings, hardware)


def test_the_chat_keeps_the_conversation(recipe, folder):
    typed = f"Jam?\n{'x' * 600}\nAnd?\n"
    outcome = recipe("finetune", "--mode=chat", f"--model_dir={folder}", stdin=typed)
    assert outcome.out.splitlines() == ["Red.", "", "Zoë"]
    assert "The model reads 512" in outcome.err


@pytest.mark.slow
def test_each_client_of_the_server_has_its_own_conversation(folder):
    talks = [("Tea?", "Hot.", "Milk."), ("Jam?", "Red.", "Zoë")] * 10
    with served("finetune", folder) as (server, ask), ThreadPoolExecutor(20) as pool:

        def go_on(talk):
            before = [{"role": "user", "content": talk[0]}]
            before += [{"role": "assistant", "content": talk[1]}]
            chunks = ask("And?", before, stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        assert list(pool.map(go_on, talks)) == [talk[2] for talk in talks]
        whole, cut = ask("Tea?"), ask("Tea?", max_tokens=2)
        assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("stop", 4)
        assert (cut.choices[0].finish_reason, cut.choices[0].message.content) == ("length", "Ho")
        with pytest.raises(openai.BadRequestError, match="The model reads 512"):
            ask("x" * 600)

        def memory_after(requests):
            list(
                pool.map(lambda i: ask("t" * (i % 50), temperature=i / 1e3, max_tokens=2), requests)
            )
            return psutil.Process(server.pid).memory_info().rss

        warm = memory_after(range(200))
        assert memory_after(range(200, 1200)) - warm < 10e6


def test_the_base_model_is_scored_beside_the_tuned_one_and_needs_no_run(
    recipe, base, folder, tmp_path
):
    scores = results(folder)
    before = scores["base"]["training_examples"]
    assert before["loss"] > 2 * scores["training_examples"]["loss"]
    assert scores["forgetting"]["questions"] == len(forgetting.QUESTIONS)
    flags = "--checkpoint=base", f"--pretrained={base}", f"--model_dir={tmp_path}/none"
    scored = recipe("finetune", "--mode=eval", f"--data={base}/talks.txt", *flags).json
    assert scored == pytest.approx(before, rel=1e-4)
    assert not (tmp_path / "none").exists()
    assert "not for training" in recipe("finetune", *flags, status=1).err


@pytest.mark.slow
def test_the_base_model_chats_and_serves_with_or_without_a_run(recipe, base, folder, bot, tmp_path):
    _, bot = bot
    expected = "".join(bot.answer([], "Tea?"))
    flags = "--checkpoint=base", "--max_tokens=6"
    outcome = recipe("finetune", "--mode=chat", f"--model_dir={folder}", *flags, stdin="Tea?")
    assert outcome.out.strip() != "Hot."
    with served("finetune", tmp_path / "none", f"--pretrained={base}", *flags) as (_, ask):
        assert ask("Tea?").choices[0].message.content == expected


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ("lora", "with 6,[0-9,]+ weights, needs about .*only 8.0 GiB.*smaller --pretrained"),
        ("full", "--tuning=lora needs much less"),
    ],
)
def test_a_model_that_is_too_large_is_refused_before_its_weights_are_read(
    train, tmp_path, monkeypatch, tuning, message
):
    monkeypatch.setattr(host_memory, "available", lambda: 8 << 30)
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 50_000}
    (tmp_path / "config.json").write_text(json.dumps(tiny_llama.CONFIG | sizes | heads))
    outcome = train(tmp_path / "run", f"--pretrained={tmp_path}", f"--tuning={tuning}", status=1)
    assert re.search(message, outcome.err, re.DOTALL)


def test_a_batch_that_is_too_large_is_refused(train, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 1 << 30)
    outcome = train(tmp_path, "--batch_size=128", "--max_length=16384", status=1)
    assert "Raise --accumulate" in outcome.err


@pytest.mark.parametrize("export_format", ["transformers", "gguf"])
def test_a_full_disk_is_named_and_leaves_the_earlier_export(tmp_path, export_format):
    base = opened(tiny_llama.write_with_merges(tmp_path / "base"))
    settings = finetune.Settings(export_format=export_format)
    out = base.save(base.weights, tmp_path / "out", "", settings)
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=f"Cannot write to {out}"):
            base.save(base.weights, out, "Be brief.", settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before


def test_a_run_holds_only_lora_and_refuses_another_base(recipe, folder, tmp_path):
    weights = [name for name in newest_values(folder) if name.startswith("model/")]
    assert len(weights) == 8
    assert all(name.startswith("model/lora/") for name in weights)
    other = f"--pretrained={tiny_llama.write(tmp_path, seed=1)}"
    outcome = recipe("finetune", "--mode=chat", f"--model_dir={folder}", other, status=1)
    assert "holds another model" in outcome.err


def test_the_export_is_the_tuned_model_with_lora_merged(recipe, train, folder, base, tmp_path):
    flags = "finetune", "--mode=export", f"--model_dir={folder}"
    recipe(*flags, f"--export_dir={tmp_path}/out")
    assert "base model" in recipe(*flags, f"--export_dir={base}", status=1).err
    still = "--tuning=full", "--train_steps=1", "--learning_rate=1e-12"
    train(tmp_path / "run", f"--pretrained={tmp_path}/out", *still)
    test = results(folder)["training_examples"]
    assert results(tmp_path / "run")["training_examples"] == pytest.approx(test, abs=1e-4)
    # Each byte is a token here, and each reply has an end mark.
    assert test["bits_per_byte"] == pytest.approx(test["loss"] / math.log(2))


def test_the_export_has_the_system_prompt_and_decoding_of_chat(recipe, base, folder, tmp_path):
    system = 'Say "tea" {{ twice }}.\nZoë \\ 🙂'
    paths = f"--model_dir={folder}", f"--export_dir={tmp_path}/out"
    recipe("finetune", "--mode=export", *paths, f"--system={system}")
    exported, original = ChatFormat(tmp_path / "out"), ChatFormat(base)
    asked = [Message("user", "Tea?")]
    assert exported.prompt(asked) == original.prompt([Message("system", system), *asked])
    own = [Message("system", "Be brief."), *asked]
    assert exported.prompt(own) == original.prompt(own)
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (generation["do_sample"], generation["eos_token_id"]) == (False, [tiny_llama.END])


@pytest.mark.slow
def test_a_copy_trains_with_another_optimizer(base, tmp_path):
    source = Path(finetune.__file__).read_text()
    edited = source.replace("Adam(learning_rate, beta_2=0.99)", "SGD(learning_rate, momentum=0.9)")
    assert edited != source
    (tmp_path / "mine.py").write_text(edited)
    flags = f"--pretrained={base}", f"--data={base}/talks.txt", "--tuning=adapters", "--noxla"
    sizes = "--max_length=48", "--max_tokens=2", "--learning_rate=0.05", "--train_steps=40"
    command = sys.executable, tmp_path / "mine.py", *flags, *sizes, f"--model_dir={tmp_path}/run"
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)})
    scores = results(tmp_path / "run")
    assert any("optimizer/sgd" in name for name in newest_values(tmp_path / "run"))
    assert scores["training_examples"]["loss"] < math.log(260)  # That of a uniform guess.


@pytest.mark.slow
def test_a_copy_with_an_edited_activation_refuses_the_saved_weights(folder, tmp_path):
    source = Path(finetune.__file__).read_text()
    (tmp_path / "finetune.py").write_text(source.replace("tf.sigmoid(gate)", "tf.tanh(gate)"))
    command = sys.executable, tmp_path / "finetune.py", "--mode=chat", f"--model_dir={folder}"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, input="Tea?", capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout) == (1, "")
    assert "outputs" in done.stderr


def test_packed_chats_do_not_see_one_another(bot):
    model, bot = bot
    chats = [
        Chat("Be brief.", [("Tea?", "No."), ("Why?", "Hot.")]),
        Chat("Be brief.", [("A", "B")]),
    ]

    loss_fn = graph_of(lambda rows: finetune.reply_loss(model, rows).values)

    def losses(chats):
        (rows,) = scoring_rows(chats, bot.format)
        return loss_fn(rows).numpy()[rows.targets != UNSCORED]

    alone = np.concatenate([losses([chat]) for chat in chats])
    np.testing.assert_allclose(losses(chats), alone, atol=1e-4)


def test_the_cache_gives_the_tokens_that_reading_it_all_again_does(bot):
    model, bot = bot
    order = np.arange(300, dtype=np.int32)[None]
    all_logits = graph_of(lambda ids: model.logits(model(ids, order, 0 * order)[0]))
    for said in ("tea " * 70, "tea " * 30 + "jam"):  # In two parts, then after a shared beginning.
        messages = [Message("user", said)]
        reply = bot.stream(messages, bot.settings)
        pieces = [piece for piece in reply.pieces if piece is not None]
        ids, decode, texts = bot.format.prompt(messages), bot.format.decoder(), []
        assert (reply.prompt_tokens, reply.max_tokens, len(pieces)) == (len(ids), 6, 6)
        for _ in pieces:
            logits = all_logits(np.resize(np.int32(ids), (1, 300)))
            ids.append(int(np.argmax(logits[len(ids) - 1, : bot.format.size])))
            texts.append(decode(ids[-1]) or "")
        assert pieces == texts


def test_a_long_prompt_can_be_abandoned_and_a_reply_meets_no_new_shape(bot):
    model, shapes = bot[0], []

    def function(fn, keeps_state, compiled):
        def step(ids, span, sampling, cache):
            shapes.append((len(ids), cache[0].shape[3]))
            return 7, cache

        return step if compiled else fn

    model = SimpleNamespace(config=replace(model.config, positions=8192))
    tokens = TokenGenerator(model, 258, function).tokens([1] * 1000, finetune.Settings())
    reading = itertools.takewhile(lambda token: token is None, tokens)
    assert [len(shapes) for _ in reading] == list(range(1, 18))  # A pause after each call.
    compiled = set(shapes)
    assert list(itertools.islice(tokens, 100)) == [7] * 100
    assert shapes[-1] == (1, 2048)
    assert set(shapes) == compiled


def test_an_empty_thinking_block_is_learned_but_not_shown(tmp_path, monkeypatch):
    opening = "{% if m.role == 'assistant' and loop.last %}<t></t>{% endif %}{{ m.content }}"
    template = tiny_llama.TEMPLATE.replace("{{ m.content }}", opening)
    tuned = Tuned(tiny_llama.write(tmp_path, template=template))
    ids, start = tuned.format.answered([Message("user", "Tea?"), Message("assistant", "No.")])
    assert ids[start:] == [*b"<t></t>No.", tiny_llama.END]
    for written, shown in [(b"<t></t>No.", "No."), (b"<t>Hm</t>No.", "<t>Hm</t>No.")]:
        tokens = [*written, tiny_llama.END]
        monkeypatch.setattr(tuned.bot.generator, "tokens", lambda *_, tokens=tokens: tokens)
        assert tuned.reply([Message("user", "Tea?")]) == shown


def test_sampling_follows_the_seed(bot):
    _, bot = bot

    def reply(seed):
        settings = replace(bot.settings, temperature=2, seed=seed)
        return list(filter(None, bot.stream([Message("user", "Tea?")], settings).pieces))

    assert reply(1) == reply(1) != reply(2)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, tuning):
    flags = f"--tuning={tuning}", "--train_steps=24"
    train(tmp_path / "whole", *flags, "--checkpoint_secs=0")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for path in sorted(tmp_path.glob("cut/checkpoints/step-*"))[-2:]:
        path.unlink()
    assert "from step 22" in train(tmp_path / "cut", *flags).err
    assert_same_values(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_devices_parts_and_precision_change_only_the_rounding(train, tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"Add {i}\tIt is {i + 1}\n" for i in range(40)))
    data = f"--data={tmp_path}/pairs.tsv", "--hold_out=always"

    def run(*flags):
        folder = tmp_path / "".join(flags)
        outcome = train(folder, *data, "--train_steps=4", "--batch_size=5", *flags)
        assert "computed whole" not in outcome.err
        return folder

    plain = run("--precision=float32")
    assert_same_losses(plain, run("--cpu_replicas=2", "--accumulate=2"))
    loss = results(run("--precision=bfloat16", "--xla"))["train"]["loss"]
    assert loss == pytest.approx(results(plain)["train"]["loss"], rel=0.05)
    halved = results(run("--precision=float16"))  # It skips updates while it finds its loss scale.
    assert halved["validation"]["loss"] < 0.9 * halved["train"]["loss"]


@pytest.mark.slow
def test_it_trains_and_chats_on_a_remote_worker(hosts, recipe, folder, tmp_path):
    laptop, desktop = hosts
    (tmp_path / "laptop").mkdir()
    flags = *tiny_llama.flags(tmp_path / "laptop/llama"), "--train_steps=8", "--precision=float32"
    flags += ("--hold_out=always",)
    here, there = tmp_path / "here", tmp_path / "laptop/run"
    recipe("finetune", *flags, f"--model_dir={here}")
    worker = desktop.python(
        "-m",
        "common.worker",
        f"--listen={desktop.address}",
        "--trust_network",
        hiding=tmp_path / "laptop",
    )
    remote = re.search(r"--remote=\S+", read_until(worker.stdout, "--remote="))[0]

    def output(*flags):
        process = laptop.python("-m", "recipes.finetune", *flags, remote, stdin=subprocess.PIPE)
        out, err = process.communicate("Jam?\nAnd?\n", timeout=180)
        assert process.returncode == 0, err
        return out

    output(*flags, f"--model_dir={there}")
    assert_same_losses(here, there)
    assert output("--mode=chat", f"--model_dir={folder}").splitlines() == ["Red.", "Zoë"]
