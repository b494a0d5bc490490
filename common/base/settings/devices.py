"""The flags that choose and configure hardware."""

import re
from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import Flags, flag

# The user, the host and the port. None of them can be taken for an option of ssh.
SSH_HOST = re.compile(
    r"(?:ssh://)?(?:(\w[\w.@-]*)@)?(\w[\w.-]*|\[[0-9A-Fa-f:]+\])(?::(\d{1,5}))?/?"
)


@dataclass(frozen=True)
class Request:
    gpus: str = "auto"  # "auto", "all" or a number.
    ids: tuple[str, ...] = ()  # Indices as in nvidia-smi, or the beginnings of UUIDs.
    share: bool = False  # Take cards even if they are busy or claimed.

    @property
    def is_explicit(self) -> bool:
        return self.gpus != "auto" or bool(self.ids)


@dataclass(frozen=True)
class GpuSettings(Flags):
    """Choosing GPUs."""

    gpus: str = flag(
        "auto",
        "auto, a number, or all. auto is the scheduler's grant, else one free GPU, else the CPU.",
    )
    gpu_ids: str = flag("", "These cards, by nvidia-smi's index or by UUID, as in 0,2.")
    require_gpus: bool = flag(False, "Fail if the request cannot be met, in place of a warning.")
    gpu_wait: float = flag(0.0, "Seconds to wait for cards to come free.", low=0)
    share_gpus: bool = flag(False, "Take cards even if they are busy or claimed, and claim none.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|all|0|[1-9][0-9]*", self.gpus):
            raise UserError(
                f"--gpus={self.gpus} must be auto, all or a number. --gpu_ids names cards."
            )
        ids = self.request.ids
        if len(set(ids)) < len(ids) or not all(re.match(r"\d+$|GPU-|MIG-", id_) for id_ in ids):
            raise UserError(f"--gpu_ids={self.gpu_ids} must list indices or UUIDs, each once.")
        if self.gpus == "0" and (ids or self.require_gpus):
            raise UserError("--gpus=0 means the CPU. Leave out --gpu_ids and --require_gpus.")

    @property
    def request(self) -> Request:
        return Request(self.gpus, tuple(self.gpu_ids.replace(",", " ").split()), self.share_gpus)


@dataclass(frozen=True)
class DeviceSettings(GpuSettings):
    """Where and how TensorFlow computes."""

    cpu_replicas: int = flag(
        0, "Train on this many logical CPU devices, by the same code as on GPUs.", low=0, high=64
    )
    remote: str = flag("", "Compute on another machine: HOST:PORT or ssh://[USER@]HOST[:PORT].")
    run_on: str = flag("", "Run the whole command on [USER@]HOST over ssh, and fetch its files.")
    max_send_gb: float = flag(1.0, "With --run_on, ask before sending more than this.", low=0)
    remote_python: str = flag(
        "python3",
        "With ssh:// or --run_on, a Python there that has this project. --run_on can build one.",
    )
    peer_wait: float = flag(120.0, "With several hosts, seconds to wait for all to start.", low=1)
    soft_placement: bool = flag(True, "Run on the CPU any op that the GPU has no kernel for.")
    log_device_placement: bool = flag(False, "Log the device of every op.")
    precision: str = flag(
        "auto", "What training multiplies in. auto takes bfloat16 where the hardware has it.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )  # fmt: skip
    mixed_precision: bool = flag(False, "Compute in float16, with loss scaling.")
    accumulate: int = flag(
        1, "Compute each batch in this many parts, to need less memory.", low=1, high=4096
    )
    xla: bool = flag(True, "Compile the training step. On a GPU, recurrent layers stay with cuDNN.")
    inter_op_parallelism_threads: int = flag(
        0, "How many ops run at once. Unset: from this job's cores.",
        short="inter", low=0, high=1024,
    )  # fmt: skip
    intra_op_parallelism_threads: int = flag(
        0, "Threads inside one CPU op. Unset: from this job's cores.",
        short="intra", low=0, high=1024,
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        wants_gpus = self.require_gpus or (self.request.is_explicit and self.gpus != "0")
        if self.cpu_replicas and (wants_gpus or self.remote):
            raise UserError("--cpu_replicas runs on this CPU. Leave out --remote and GPU flags.")
        if self.mixed_precision and self.precision not in ("auto", "float16"):
            raise UserError("--mixed_precision means --precision=float16. Give one of the two.")
        if self.run_on and not SSH_HOST.fullmatch(self.run_on):
            raise UserError(f"--run_on={self.run_on} must look like [USER@]HOST[:PORT].")
        if self.run_on and self.remote:
            raise UserError("--run_on moves the whole command, --remote only its step. Give one.")

    @property
    def asked_precision(self) -> str:
        return "float16" if self.mixed_precision else self.precision
