"""Checkpoints of an earlier format, as the present one has them. Files are never rewritten."""

from collections.abc import Mapping, Sequence

import numpy as np

from common.base.backend import tf


def with_state_unpacked(
    values: Mapping[str, np.ndarray], variables: Sequence[tf.Variable]
) -> dict[str, np.ndarray]:
    """Format 1 carried a single float array between steps, with its parts side by side."""
    parts = [variable for variable in variables if variable.name.startswith("carried")]
    packed = values.get("step/carried.0")
    if packed is None or len(parts) < 2 or "step/carried.1" in values:
        return dict(values)
    ends = np.cumsum([part.shape[-1] for part in parts])
    if ends[-1] != packed.shape[-1]:
        return dict(values)
    arrays = zip(np.split(packed, ends[:-1], axis=-1), parts, strict=True)
    typed = [array.astype(part.dtype.as_numpy_dtype) for array, part in arrays]
    return {**values, **{f"step/carried.{i}": array for i, array in enumerate(typed)}}
