"""Keeps every released module path working, with no file at the old place.

A path with one home is that very module. One with several is a view, which looks a name up in each
home in turn. `common._released:NAME` is a home for what has been retired, and
`common._released.of_RECIPE` gives what a recipe has retired.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# Released path -> its present homes, with spaces between.
MOVED = {
    "common.atomic": "common.base.atomic",
    "common.backend": "common.base.backend",
    "common.chat": "common.training.chat",
    "common.cli": "common.training.recipe common._released:cli",
    "common.command": "common.base.command",
    "common.compute.cluster": "common.hardware.cluster",
    "common.compute.estimator": "common.hardware.estimator",
    "common.compute.hardware": "common.hardware.hardware",
    "common.compute.hosts": "common.hardware.hosts",
    "common.compute.local": "common.hardware.local",
    "common.compute.loss_scale": "common.hardware.loss_scale",
    "common.compute.membership": "common.hardware.membership",
    "common.compute.prefetch": "common.hardware.prefetch",
    "common.compute.saver": "common.hardware.saver",
    "common.compute.setup": "common.hardware.connect",
    "common.compute.step": "common.hardware.step",
    "common.console": "common.base.console",
    "common.datasets.builders": "common.data.catalogue.builders",
    "common.datasets.chatterbot": "common.data.catalogue.chatterbot",
    "common.datasets.dialogues": "common.data.dialogues.loading",
    "common.datasets.download": "common.data.catalogue.download",
    "common.datasets.fetch": "common.data.catalogue.fetch",
    "common.datasets.labelled": "common.data.tables.labelled",
    "common.datasets.splits": "common.data.splits",
    "common.datasets.standard": "common.data.catalogue.standard",
    "common.datasets.synthetic": "common.data.tables.synthetic",
    "common.datasets.tables": "common.data.tables.loading",
    "common.datasets.text": "common.data.text.loading",
    "common.decoding": "common.nn.decoding",
    "common.errors": "common.base.errors",
    "common.export": "common.training.export",
    "common.features.buckets": "common.data.dialogues.buckets",
    "common.features.characters": "common.data.text.characters",
    "common.features.inference": "common.data.tables.inference",
    "common.features.schema": "common.data.tables.schema common.data.tables.targets",
    "common.features.subwords": "common.data.dialogues.subwords",
    "common.flags": "common.base.flags",
    "common.gpus.acquire": "common.hardware.gpus.acquire",
    "common.gpus.choice": "common.hardware.gpus.choice",
    "common.gpus.claims": "common.hardware.gpus.claims",
    "common.gpus.cores": "common.hardware.gpus.cores",
    "common.gpus.doctor": "common.hardware.gpus.doctor",
    "common.gpus.grants": "common.hardware.gpus.grants",
    "common.gpus.installation": "common.hardware.gpus.installation",
    "common.gpus.inventory": "common.hardware.gpus.inventory",
    "common.gpus.nvml_probe": "common.hardware.gpus.nvml_probe",
    "common.layers.dropout": "common.nn.dropout common.base.row_keys",
    "common.layers.ngrams": "common.nn.ngrams",
    "common.layers.recurrent": "common.nn.recurrent",
    "common.layers.scans": "common.nn.scans",
    "common.metrics.binary": "common.nn.metrics.binary",
    "common.metrics.pictures": "common.nn.metrics.pictures",
    "common.metrics.replies": "common.nn.metrics.replies",
    "common.predictions": "common.data.tables.predictions",
    "common.readers.adult": "common.data.catalogue.adult",
    "common.readers.cornell": "common.data.catalogue.cornell",
    "common.readers.delimited": "common.data.files.delimited",
    "common.readers.dialogues": "common.data.dialogues.reading",
    "common.readers.files": "common.data.files.archives",
    "common.readers.numbers": "common.data.tables.numbers",
    "common.readers.tables": "common.data.tables.reading",
    "common.readers.text": "common.data.files.text",
    "common.remote.client": "common.hardware.remote.client",
    "common.remote.gateway": "common.hardware.remote.gateway",
    "common.remote.loopback": "common.hardware.remote.loopback",
    "common.remote.protocol": "common.hardware.remote.protocol",
    "common.remote.server": "common.hardware.remote.server",
    "common.remote.ssh": "common.hardware.remote.ssh",
    "common.remote.step": "common.hardware.remote.step",
    "common.runs.checkpoints": "common.training.checkpoints",
    "common.runs.estimator_loop": "common.training.estimator_loop",
    "common.runs.folder": "common.training.folder",
    "common.runs.loop": "common.training.loop",
    "common.runs.meter": "common.training.meter",
    "common.runs.progress": "common.training.progress",
    "common.runs.run": "common.training.run",
    "common.runs.signals": "common.training.signals",
    "common.runs.summaries": "common.training.summaries",
    "common.schedules": "common.nn.schedules common.data.rows",
    "common.settings": "common.base.settings.run",
}
_PACKAGES = {path.rpartition(".")[0] for path in MOVED} - {"common"}


class _View(ModuleType):
    def _home_of(self, name: str) -> object:
        homes = () if name.startswith("__") else MOVED[self.__name__].split()
        return next(
            (home for home in map(pkgutil.resolve_name, homes) if hasattr(home, name)), None
        )

    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        if home := self._home_of(name):
            return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if home := self._home_of(name):
            setattr(home, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        homes = map(pkgutil.resolve_name, MOVED[self.__name__].split())
        return sorted({name for home in homes for name in dir(home)})


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED or name in _PACKAGES:
            return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _View(spec.name) if " " in MOVED.get(spec.name, "") else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "common.runs.run":
            importlib.import_module("common._released")  # It gives `Run` its retired methods.
        if module.__name__ in MOVED and not isinstance(module, _View):
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs for a released command."""
        home = MOVED[name].split()[-1]
        source = f"import runpy; runpy.run_module({home!r}, run_name='__main__', alter_sys=True)"
        return compile(source, name, "exec")


class _Recipes(ModuleType):
    """Python sets each recipe on its package as it is imported. That lends it its retired names."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if isinstance(value, ModuleType):
            vars(value).setdefault("__getattr__", functools.partial(_retired_from, name))


def _retired_from(recipe: str, name: str) -> object:
    if not name.startswith("_"):
        names_of = getattr(importlib.import_module("common._released"), f"of_{recipe}", None)
        if names_of and name in names_of():
            return names_of()[name]
    raise AttributeError(f"module 'recipes.{recipe}' has no attribute {name!r}")


def install_for_recipes() -> None:
    sys.modules["recipes"].__class__ = _Recipes


def install() -> None:
    # Ahead of the usual finders, which would take a folder of stale bytecode for a package.
    sys.meta_path.insert(0, _Importer())
