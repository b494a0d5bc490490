"""The flags that choose and configure hardware, and that say where a command runs."""

import re
from dataclasses import dataclass

from common.base import ssh
from common.base.errors import UserError
from common.base.flags import Flags, flag


@dataclass(frozen=True)
class Request:
    gpus: str = "auto"  # "auto", "all" or a number.
    ids: tuple[str, ...] = ()  # Indices as in nvidia-smi, or UUID prefixes.
    share: bool = False  # Use GPUs even if they are busy or claimed.

    @property
    def is_explicit(self) -> bool:
        return self.gpus != "auto" or bool(self.ids)

    @property
    def may_be_several(self) -> bool:
        """Whether it asks for all the GPUs, or for more than one by number or by name."""
        return self.gpus not in ("auto", "0", "1") or len(self.ids) > 1


@dataclass(frozen=True)
class GpuSettings(Flags):
    """GPU selection."""

    gpus: str = flag(
        "auto",
        "Number of GPUs to use, or all. auto uses the GPUs that the scheduler granted. Without a "
        "scheduler it uses one free GPU, or the CPU if there is none.",
    )
    gpu_ids: str = flag("", "GPUs to use, by nvidia-smi index or by UUID. Example: 0,2.")
    require_gpus: bool = flag(False, "Stop with an error if the requested GPUs are not available.")
    gpu_wait: float = flag(0.0, "Seconds to wait for busy GPUs to become free.", low=0)
    share_gpus: bool = flag(
        False, "Use GPUs even if other jobs are using them, and do not reserve them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|all|0|[1-9][0-9]*", self.gpus):
            raise UserError(
                f"--gpus={self.gpus} must be auto, all or a number. To name GPUs, use --gpu_ids."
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
class JobSettings(Flags):
    """Running the command as a job, on another machine or on a cluster."""

    run_on: str = flag(
        "", "Run the whole command on [USER@]HOST over ssh, and fetch the files that it writes."
    )
    submit: bool = flag(
        False, "Queue the command on Slurm or Grid Engine: here, or on the --run_on host."
    )
    submit_options: str = flag(
        "", 'More options for sbatch or qsub. Example: "--time=8:00:00 --mem=16G".'
    )
    job_name: str = flag(
        "", "Name of the job in `python -m common.jobs`. The default is like census-1."
    )
    detach: bool = flag(False, "Return as soon as the job has started or is queued.")
    env: tuple[str, ...] = flag(
        (),
        "Environment variable for the job: NAME=VALUE, or NAME for its value in this shell. It "
        "may be repeated.",
    )
    send: tuple[str, ...] = flag(
        (),
        "With --run_on, also send the files that match this path or pattern. It may be repeated.",
    )
    max_send_gb: float = flag(
        1.0, "With --run_on, ask before sending more than this many gigabytes.", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run_on:
            ssh.Host.parse(self.run_on, "run_on")
        if self.submit_options and not self.submit:
            raise UserError("--submit_options needs --submit.")
        # A recipe may have a flag of its own that is named env.
        has_variables = self.env and isinstance(self.env, tuple)
        if (self.job_name or self.detach or has_variables) and not self.is_job:
            raise UserError("--job_name, --detach and --env need --run_on or --submit.")
        if self.job_name and not re.fullmatch(r"\w[\w.-]{0,63}", self.job_name, re.ASCII):
            raise UserError(
                f"--job_name={self.job_name} must be at most 64 letters, digits, dots, dashes and "
                "underscores, and must not start with a dot or a dash."
            )

    @property
    def is_job(self) -> bool:
        return bool(self.run_on or self.submit)


@dataclass(frozen=True)
class DeviceSettings(GpuSettings, JobSettings):
    """Devices and performance."""

    cpu_replicas: int = flag(
        0, "Train on this many logical CPU devices, to test multi-GPU code without GPUs.",
        low=0, high=64,
    )  # fmt: skip
    remote: str = flag(
        "",
        "Compute on another machine, and keep the files on this one. Give "
        "ssh://[USER@]HOST[:PORT] to start a worker there, or the HOST:PORT or Unix socket path "
        "of a running worker.",
    )
    remote_python: str = flag(
        "python3",
        "Python interpreter on the remote host. --remote=ssh:// needs one that has this project "
        "installed. --run_on can build an environment itself.",
    )
    peer_wait: float = flag(
        120.0, "When training on several hosts, seconds to wait for all of them to start.", low=1
    )
    trust_network: bool = flag(
        False,
        "Allow a port that other hosts can reach without authentication. Anyone who reaches that "
        "port can run code as you.",
    )
    soft_placement: bool = flag(True, "Run an op on the CPU if it has no GPU kernel.")
    log_device_placement: bool = flag(False, "Log the device that each op runs on.")
    precision: str = flag(
        "auto",
        "Data type of the matrix multiplications in training. auto uses bfloat16 if the hardware "
        "supports it, and float32 otherwise.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    mixed_precision: bool = flag(
        False, "Compute in float16 with loss scaling. This is the same as --precision=float16."
    )
    accumulate: int = flag(
        1, "Gradient accumulation: split each batch into this many parts, to use less memory.",
        low=1, high=4096,
    )  # fmt: skip
    xla: bool = flag(
        True, "Compile the training step with XLA. On a GPU, recurrent layers still use cuDNN."
    )
    inter_op_parallelism_threads: int = flag(
        0, "Number of ops that run in parallel. 0 uses the number of cores that this job has.",
        short="inter", low=0, high=1024,
    )  # fmt: skip
    intra_op_parallelism_threads: int = flag(
        0, "Number of threads in one CPU op. 0 uses the number of cores that this job has.",
        short="intra", low=0, high=1024,
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        wants_gpus = self.require_gpus or (self.request.is_explicit and self.gpus != "0")
        if self.cpu_replicas and (wants_gpus or self.remote):
            raise UserError("--cpu_replicas uses the local CPU. Leave out --remote and GPU flags.")
        if self.mixed_precision and self.precision not in ("auto", "float16"):
            raise UserError("--mixed_precision means --precision=float16. Pass only one of them.")
        if self.submit and self.remote:
            raise UserError("--submit computes on the cluster's own nodes. Leave out --remote.")
        if self.run_on and self.remote:
            raise UserError(
                "--run_on and --remote cannot be combined. Use --run_on to run the whole command "
                "on the remote host, or --remote to run only the computation there."
            )

    @property
    def asked_precision(self) -> str:
        return "float16" if self.mixed_precision else self.precision
