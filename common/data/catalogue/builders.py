"""TFDS builders for the two standard sets that its catalogue lacks.

Both read their raw files, loose or zipped, from TFDS's manual folder, which `standard` fills.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow_datasets as tfds

from common.base.errors import UserError
from common.data.catalogue import adult, cornell
from common.data.files import delimited
from common.data.files.archives import File, files_in

Examples = Iterator[tuple[int, Mapping[str, object]]]


class CornellMovieDialogs(tfds.core.GeneratorBasedBuilder):
    """One example per conversation, split by film. A line that is missing is an empty turn."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Put cornell_movie_dialogs_corpus.zip, or its files, there."

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Conversations from film scripts (Danescu-Niculescu-Mizil and Lee, 2011).",
            features=tfds.features.FeaturesDict(
                {"film": np.int32, "turns": tfds.features.Tensor(shape=(None,), dtype=np.str_)}
            ),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        files = cornell.find(files_in(str(dl_manager.manual_dir)))
        if files is None:
            raise UserError(f"{dl_manager.manual_dir} is not the Cornell corpus. Get another copy.")
        found = list(cornell.conversations(*files))
        return {
            split: self._generate_examples([c for c in found if cornell.split_of(c[0]) == split])
            for split in ("train", "validation", "test")
        }

    def _generate_examples(self, conversations: list[tuple[int, list[str | None]]]) -> Examples:
        for key, (film, turns) in enumerate(conversations):
            yield key, {"film": film, "turns": [turn or "" for turn in turns]}


class AdultCensus(tfds.core.GeneratorBasedBuilder):
    """One example per person, with the official training and test splits."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Put adult.zip, or adult.data and adult.test, there."

    def _info(self) -> tfds.core.DatasetInfo:
        types = {name: np.int64 if name in adult.NUMERIC else np.str_ for name in adult.COLUMNS}
        return tfds.core.DatasetInfo(
            builder=self,
            description="Income from the 1994 US census (Becker and Kohavi, 1996; CC BY 4.0).",
            features=tfds.features.FeaturesDict(types),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        files = adult.find(files_in(str(dl_manager.manual_dir)))
        if files is None:
            raise UserError(f"{dl_manager.manual_dir} lacks adult.data or adult.test. Add them.")
        train, test = files
        return {"train": self._generate_examples(train), "test": self._generate_examples(test)}

    def _generate_examples(self, file: File) -> Examples:
        rows = delimited.rows(file, delimited.find_layout(file))
        people = itertools.dropwhile(lambda row: not adult.is_row(row[1]), rows)  # After a title.
        for key, (number, cells) in enumerate(people):
            if len(cells) != len(adult.COLUMNS) or not adult.is_row(cells):
                raise UserError(
                    f"{file.path}, line {number}: this is not a row of Adult. Get another copy."
                )
            row = dict(zip(adult.COLUMNS, cells, strict=True))
            row[adult.LABEL] = row[adult.LABEL].rstrip(".")
            yield key, row | {name: int(row[name]) for name in adult.NUMERIC}
