"""Prints what NVML knows, as JSON.

This runs as a process of its own, because NVML can crash or hang on a sick driver.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pynvml


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Any query can be unsupported: on MIG, on WSL2, or with unified memory."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _instances(card: Any) -> Iterator[Any]:
    """The card itself or, if it is split by MIG, its parts."""
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield card
        return
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
        if instance := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot):
            yield instance


def _describe(index: int, handle: Any) -> dict[str, Any]:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return {
        "index": index,
        "uuid": _ask(pynvml.nvmlDeviceGetUUID, handle),
        "name": _ask(pynvml.nvmlDeviceGetName, handle) or "GPU",
        "memory_total": memory.total if memory else None,
        "memory_used": memory.used if memory else None,
        "utilization": rates.gpu if rates else None,
        "processes": len(processes or ()),
        "compute_mode": _ask(pynvml.nvmlDeviceGetComputeMode, handle) or 0,
    }


def probe() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return {"error": "" if error.value in absent else str(error)}
    cards = []
    for index in range(count):
        # A card that is lost, or not ours to see, must not hide the others.
        if card := _ask(pynvml.nvmlDeviceGetHandleByIndex, index):
            cards += [_describe(index, handle) for handle in _instances(card)]
    return {
        "driver": _ask(pynvml.nvmlSystemGetDriverVersion) or "unknown",
        "cards": [card for card in cards if card["uuid"]],
    }


if __name__ == "__main__":
    print(json.dumps(probe()))
