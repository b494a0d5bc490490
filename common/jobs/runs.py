"""What a job's removal of a file means in a run folder, where the newest checkpoint counts."""

import re
from collections.abc import Collection

_PART = re.compile(r"/((checkpoints|events|estimator|assets)/.*|results\.json)")
_CHECKPOINT = re.compile(r"(.*)/checkpoints/step-(\d+)(\.best)?\.npz")


class RunFolders:
    """The run folders among the files that are on the other machine now."""

    def __init__(self, files: Collection[str]):
        self._folders = [p.removesuffix("/run.json") for p in files if p.endswith("/run.json")]
        self._checkpoints = [match for path in files if (match := _CHECKPOINT.fullmatch(path))]

    def folder_of(self, path: str) -> str | None:
        """The run that wrote this, if one did."""
        inside = (folder for folder in self._folders if path.startswith(folder + "/"))
        return next((f for f in inside if _PART.fullmatch(path.removeprefix(f))), None)

    def is_outdated(self, path: str) -> bool:
        """Whether this is a checkpoint that nothing would choose, beside those that are there."""
        if "/estimator/model.ckpt-" in path:  # An index file names the ones that count.
            return self.folder_of(path) is not None
        ours = _CHECKPOINT.fullmatch(path)
        return ours is not None and any(
            other[1] == ours[1] and int(other[2]) > int(ours[2]) and (other[3] or not ours[3])
            for other in self._checkpoints
        )
