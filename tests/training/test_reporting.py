import math
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from common.base import console
from common.hardware.step import TrainStep
from common.training.progress import Progress
from common.training.summaries import Summaries
from tests.support import TINY, results


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shakespeare", {"bits_per_char", "sample"}),
        ("chatbot", {"bits_per_byte", "sample", "attention"}),
        ("census", {"accuracy", "auc", "pr_curve", "importance", "confusion_matrix"}),
    ],
)
def test_tensorboard_gets_scalars_samples_and_settings(reference, name, expected):
    def tags(split):
        return set(
            EventAccumulator(str(reference(name) / "events" / split)).Reload().Tags()["tensors"]
        )

    assert tags("train") >= {"loss", "learning_rate", "settings"}
    assert tags("validation") >= {"loss", *expected}
    assert results(reference(name))["step"] == 20


def test_a_score_too_large_for_float32_is_shown_as_infinite(tmp_path):
    summaries = Summaries(tmp_path)
    for step, value in enumerate([1.5, math.exp(100), -1e300, 10**40]):
        summaries.scalars("validation", step, {"score": value})
    summaries.flush()
    events = EventAccumulator(str(tmp_path / "validation")).Reload().Tensors("score")
    shown = [make_ndarray(event.tensor_proto) for event in events]
    assert shown == [1.5, math.inf, -math.inf, math.inf]


def test_users_text_stays_text(tmp_path):
    summaries = Summaries(tmp_path)
    summaries.text("train", 0, "sample", "# Title\n\n![x](http://a.example/b)\r```\n<b>bold</b>")
    summaries.flush()
    (event,) = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("sample")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0].decode())
    assert html.startswith("<pre><code># Title")
    assert html.count("<") == 4
    assert console.printable("a\x1b[2J\x9b\tb\n") == "a\\x1b[2J\\x9b\tb\n"


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    progress = Progress(0, 10, "chars")
    progress.update(1, 4.0, 0)
    progress.update(10, 1.5, 12345)
    progress.close()
    shown = capsys.readouterr().err
    assert "step 10/10  loss 1.500  12,345 chars/s  00:00 left" in shown
    assert ("\r" in shown) == ("100%|" in shown) == terminal


def test_a_starved_device_gets_advice_and_a_profile(recipe, tmp_path, monkeypatch):
    place = TrainStep.place
    monkeypatch.setattr(TrainStep, "place", lambda *a: time.sleep(0.2) or place(*a))
    flags = [*TINY["census"], "--train_steps=11", f"--model_dir={tmp_path}", "--profile"]
    assert "the device is waiting for input" in recipe("census", *flags).err
    (trace,) = tmp_path.glob("events/plugins/profile/*/*.xplane.pb")
    assert trace.stat().st_size > 1000
