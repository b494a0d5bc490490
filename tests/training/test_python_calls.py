import signal
import sys

import pytest

from common import UserError
from recipes.shakespeare import recipe
from tests.support import SAMPLES, results
from tests.support.toys import interrupt

TINY = {"data": SAMPLES / "fables.txt", "rnn_units": 8, "embedding_dim": 4, "seq_length": 12}
TINY |= {"batch_size": 8, "length": 5, "train_steps": 4, "xla": False}


def test_each_mode_returns_its_result_whatever_argv_holds(
    tmp_path, monkeypatch, during_step, capsys
):
    monkeypatch.setattr(sys, "argv", ["kernel.py", "-f", "connection.json", "--clean"])
    monkeypatch.chdir(tmp_path)
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    during_step(2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        recipe.run(**TINY, clean=True)
    advice = capsys.readouterr().err.splitlines()[-1]
    assert advice.startswith("Saved step 2 on SIGINT. To resume: recipe.run(data=")
    assert "clean" not in advice.replace(str(tmp_path), "")

    trained = recipe.run(**TINY)
    assert trained == results(tmp_path / "runs/shakespeare")
    assert recipe.run(mode="eval") == pytest.approx(trained["test"])
    text = recipe.run(mode="sample", prompt="The", length=9)
    assert (text[:3], len(text)) == ("The", 12)
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rnn_unit": 3}, "Did you mean: rnn_units"),
        ({"rnn_units": "many"}, "must be of type int"),
        ({"rnn_units": 0}, "at least 1"),
        ({"mode": "sample"}, r"no trained model.*recipe\.run\(model_dir="),
        ({"cpu_replicas": 4}, "Restart the kernel"),
        ({"intra_op_parallelism_threads": 77}, "Restart the kernel"),
        ({"model_dir": "/proc/nowhere/run"}, "/proc/nowhere"),
    ],
)
def test_a_mistake_raises_a_user_error(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        recipe.run(**{"model_dir": tmp_path, **flags})
