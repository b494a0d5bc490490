"""The flags that every recipe has."""

import math
from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.data import DataSettings
from common.base.settings.devices import DeviceSettings


@dataclass(frozen=True)
class RunSettings(DataSettings, DeviceSettings):
    """Training and the run folder."""

    mode: str = flag("train", "The mode to run. The modes are listed above.", saved=False)
    preset: str = flag(
        "", "A named set of flag values. Flags that you give override it.", saved=False
    )
    model_dir: str = flag("", "The run folder. The default is runs/NAME.", short="md", saved=False)
    export_dir: str = flag(
        "",
        "Folder to export the model to, with --mode=export or after training.",
        short="ed",
        saved=False,
    )
    checkpoint: str = flag(
        "best",
        "Use the weights with the lowest validation loss, or the latest ones.",
        choices=("best", "last"),
        saved=False,
    )
    clean: bool = flag(False, "Delete the run and start over, instead of resuming.", saved=False)
    init_from: str = flag(
        "", "Start a new run from the weights in this run folder.", fixed=True, path=True
    )

    train_steps: int = flag(
        0,
        "Total number of training steps. If only this flag is set, --train_epochs is ignored.",
        low=0,
        high=10**9,
    )
    train_epochs: float = flag(
        0.0,
        "Number of passes over the data. If only this flag is set, --train_steps is ignored.",
        short="te",
        low=0,
        high=10**6,
    )
    batch_size: int = flag(
        32, "Global batch size, shared by all devices.", short="bs", low=1, high=2**18, fixed=True
    )
    learning_rate: float = flag(0.001, "Peak learning rate.", low=1e-12)
    patience: int = flag(
        0,
        "Stop after this many evaluations in a row with no lower validation loss. 0 disables this.",
        low=0,
    )
    seed: int = flag(0, "Random seed.", low=0, high=2**31 - 1, fixed=True)
    max_minutes: float = flag(
        0.0, "Save and stop after this many minutes. The same command resumes. 0 sets no limit.",
        low=0, saved=False,
    )  # fmt: skip
    checkpoint_secs: float = flag(
        60.0, "Longest time between checkpoints, in seconds.", low=0, saved=False
    )
    profile: bool = flag(False, "Trace ten steps for TensorBoard's profiler.", saved=False)

    @property
    def may_fall_back(self) -> bool:
        return self.mode == "train"

    def total_steps(self, steps_per_epoch: int) -> int:
        """Training ends at --train_steps or --train_epochs, whichever comes first."""
        limits = [self.train_steps, math.ceil(self.train_epochs * steps_per_epoch)]
        if not any(limits):
            raise UserError("There is nothing to train. Set --train_steps or --train_epochs.")
        return min(limit for limit in limits if limit)
