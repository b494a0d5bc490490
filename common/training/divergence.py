"""Detecting that training has diverged, and finding the last good checkpoint."""

import math

from common.base import command
from common.base.errors import UserError
from common.training.checkpoints import Checkpoints, State

MAX_LOSS_RATIO = 1e6  # A loss this many times the first loss means that training has diverged.


def lower_rate(rate: float, usual_rate: float) -> float:
    """The learning rate to advise after a divergence."""
    return float(f"{min(rate / 10, usual_rate):.3g}")


class Watch:
    """Checks the mean loss of recent steps. A step's loss is computed before its update."""

    def __init__(self, state: State):
        self._state = state
        self._last_was_good = False
        # With no recorded loss to compare with, the checkpoints so far count as good.
        if state.first_loss is None:
            state.sound_step = state.step

    def has_diverged(self, loss: float, step: int) -> bool:
        state = self._state
        if not math.isfinite(loss):
            return True
        if state.first_loss is None:
            state.first_loss = loss
        scale = max(abs(state.first_loss), 1.0)
        self._last_was_good = loss <= state.first_loss + scale
        if self._last_was_good:
            state.sound_step = step - 1
        return loss > MAX_LOSS_RATIO * scale

    def roll_back(
        self, checkpoints: Checkpoints, step: int, rate: float, usual_rate: float
    ) -> UserError:
        """Sets aside the checkpoints that have diverged, and says how to continue."""
        # After a sudden NaN, the checkpoint just before it still counts as good.
        kept = checkpoints.set_aside_after(self._state.sound_step + self._last_was_good)
        way = (
            f"go back to step {kept}, the last good checkpoint"
            if kept
            else "start from the beginning"
        )
        lower = lower_rate(rate, usual_rate)
        return UserError(
            f"Training diverged by step {step}: the loss or the weights were huge, or not finite.\n"
            f"To {way}, with a lower learning rate: {command.to_resume(learning_rate=lower)}"
        )
