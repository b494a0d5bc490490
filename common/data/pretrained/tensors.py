"""Reads the tensors in a model's safetensors files."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (Teaches NumPy bfloat16.)
import numpy as np
import safetensors

from common.base.errors import UserError
from common.data.pretrained import hub

Shape = tuple[int, ...]


class Tensors(Mapping[str, np.ndarray]):
    """The tensors by their stored names. Each is read on access, in its stored type."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        self.types: dict[str, str] = {}  # As safetensors names them, such as BF16.
        for path in hub.weight_paths(folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (It is not a dict.)
                    header = file.get_slice(name)
                    self._paths[name], self.shapes[name] = path, tuple(header.get_shape())
                    self.types[name] = header.get_dtype()
        if not self._paths:
            raise UserError(
                f"{folder} has no model.safetensors. Other formats can run code, and are not read. "
                "Convert the model with `save_pretrained` in transformers."
            )

    def require(self, shapes: Mapping[str, Shape | None]) -> None:
        """Refuses the model unless its tensors have these shapes. None means absent."""
        for name, shape in sorted(shapes.items()):
            if self.shapes.get(name) != shape:
                raise UserError(
                    f"In {self._folder}, {name} is {self.shapes.get(name, 'absent')}, but "
                    f"config.json implies that it is {shape or 'absent'}. "
                    "Get another copy or another model."
                )

    def __getitem__(self, name: str) -> np.ndarray:
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Get another copy.") from None
