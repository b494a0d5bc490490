"""Prints what NVML knows, as JSON: nvml_probe.py [INDEX OF A GPU TO SKIP]...

This runs as a separate process, because NVML can crash or hang on a faulty driver or GPU. Each
GPU's index is printed before it is queried, so after a crash the last line names the faulty one.
"""

import contextlib
import ctypes
import json
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import pynvml

T = TypeVar("T")
Handle = ctypes.c_void_p
Fields = dict[str, object]  # Those of an `inventory.Gpu`.

# pynvml decodes text strictly, and some drivers fill a name with stray bytes.
_FAILURES = (pynvml.NVMLError, UnicodeDecodeError)
_GONE = (
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
)


def _ask(query: Callable[..., T], *arguments: object) -> T | None:
    """Any query can be unsupported: on MIG, on WSL2, or with unified memory."""
    try:
        return query(*arguments)
    except _FAILURES as error:
        if getattr(error, "value", None) in _GONE:
            raise
        return None


def _instances(gpu: Handle) -> Iterator[Handle]:
    """The GPU itself or, if it is split by MIG, its parts."""
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, gpu)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield gpu
        return
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
        if instance := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot):
            yield instance


def _describe(index: int, handle: Handle) -> Fields:
    name = _ask(pynvml.nvmlDeviceGetName, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    if all(answer is None for answer in (name, memory, rates, processes, mode)):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    return {
        "index": index,
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": name or "GPU",
        "memory_total": memory.total if memory else None,
        "memory_used": memory.used if memory else None,
        "utilization": rates.gpu if rates else None,
        "processes": len(processes or ()),
        "compute_mode": mode or 0,
    }


def _lost(index: int, error: Exception) -> Fields:
    uuid = ""
    with contextlib.suppress(*_FAILURES):
        uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    if getattr(error, "value", None) == pynvml.NVML_ERROR_NO_PERMISSION:
        return {"index": index, "uuid": uuid, "fault": "is not accessible to this user"}
    said = error if isinstance(error, pynvml.NVMLError) else "an unreadable UUID"
    return {"index": index, "uuid": uuid, "fault": f"is lost (NVML: {said})"}


def probe(
    skipped: Collection[int] = (), before_gpu: Callable[[int], None] = lambda index: None
) -> dict[str, object]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return {"error": "" if error.value in absent else str(error)}
    driver = "unknown"
    with contextlib.suppress(*_FAILURES):
        driver = pynvml.nvmlSystemGetDriverVersion() or driver
    gpus: list[Fields] = []
    lost: list[Fields] = []
    for index in (index for index in range(count) if index not in skipped):
        before_gpu(index)
        try:
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus += [_describe(index, handle) for handle in _instances(gpu)]
        except _FAILURES as error:
            lost.append(_lost(index, error))
    return {"driver": driver, "gpus": gpus, "lost": lost}


if __name__ == "__main__":
    print(json.dumps(probe(set(map(int, sys.argv[1:])), lambda index: print(index, flush=True))))
