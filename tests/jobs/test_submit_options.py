"""The options that --submit passes on to a scheduler."""

import pytest

from common.jobs.remote import schedulers


@pytest.mark.parametrize(
    ("name", "options", "is_array"),
    [
        ("Slurm", "--array=1-10", True),
        ("Slurm", "-a1-10", True),
        ("Slurm", "-a 1-10", True),
        ("Slurm", "-t 1-10 --account=lab", False),  # One day and ten hours.
        ("Grid Engine", "-t 1-10", True),
        ("Grid Engine", "-a 12312300", False),  # The time to start.
    ],
)
def test_only_an_array_job_is_refused(monkeypatch, name, options, is_array):
    monkeypatch.setattr(schedulers, "_queue", lambda *words: " ".join(words))
    scheduler = schedulers.BY_NAME[name]
    if is_array:
        with pytest.raises(schedulers.Refused, match="array job"):
            scheduler.submit("job", 0, options.split())
    else:
        assert options in scheduler.submit("job", 0, options.split())
