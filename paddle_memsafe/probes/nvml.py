"""A card's memory as the driver sees it, other processes included. Every difference between drivers ends here."""

from __future__ import annotations

import ctypes
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pynvml

__all__ = ["Card", "selected_ordinal"]


def selected_ordinal() -> int:
    """The CUDA ordinal that Paddle's launcher gave this rank, else 0."""
    first = os.environ.get("FLAGS_selected_gpus", "").split(",")[0].strip()  # noqa: SIM112
    return int(first) if first.isdigit() else 0


class Card:
    """The card behind a CUDA ordinal. NVML numbers cards its own way and ignores `CUDA_VISIBLE_DEVICES`."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._open()

    @classmethod
    def find(cls, ordinal: int | None = None) -> Card | None:
        """None without a driver or such a card, or if it cannot be told from the other cards."""
        try:
            return cls(selected_ordinal() if ordinal is None else ordinal)
        except (pynvml.NVMLError, LookupError):
            return None

    def read(self, pids: Collection[int] = ()) -> dict[str, int]:
        """`card_used`, `card_free` and `card_limit`; and `card_others`, what processes not in `pids` hold.

        Unified-memory devices give nothing. `card_others` is missing where the driver hides sizes (Windows) or
        lists process ids of another namespace (containers).
        """
        if self._pid != os.getpid():
            self._open()
        try:
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=0x02000028)  # v2 leaves out the driver's
            except (pynvml.NVMLError_FunctionNotFound, TypeError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError_NotSupported:
            return {}
        values = {"card_used": memory.used, "card_free": memory.free, "card_limit": memory.total}
        sizes = self.processes()
        if sizes and None not in sizes.values() and any(pid in pids for pid in sizes):
            values["card_others"] = sum(size or 0 for pid, size in sizes.items() if pid not in pids)
        return values

    def read_or_nothing(self) -> dict[str, int]:
        with suppress(pynvml.NVMLError):
            return self.read()
        return {}

    def processes(self) -> dict[int, int | None]:
        for version in ("_v3", "_v2"):
            with suppress(pynvml.NVMLError, AttributeError):
                listed = getattr(pynvml, f"nvmlDeviceGetComputeRunningProcesses{version}")(self._handle)
                return {process.pid: process.usedGpuMemory for process in listed}
        return {}

    def _open(self) -> None:
        pynvml.nvmlInit()
        self._pid = os.getpid()
        self._handle = _handle(self._ordinal)


def _handle(ordinal: int) -> Any:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = str(ordinal) if visible is None else visible.split(",")[ordinal].strip()
    if entry.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(entry.encode())
    if not entry.startswith("GPU-") and not entry.isdigit():
        raise LookupError(entry)
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if entry.isdigit():
        # NVML goes by PCI bus. CUDA puts the fastest first, which is the same order only among equal cards.
        alike = len({pynvml.nvmlDeviceGetName(card) for card in cards}) <= 1
        if alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return cards[int(entry)]
        entry = _uuid_from_cuda(ordinal)
    for card in cards:
        name = pynvml.nvmlDeviceGetUUID(card)
        if (name.decode() if isinstance(name, bytes) else name).startswith(entry):  # CUDA accepts a prefix
            return card
    raise LookupError(entry)


def _uuid_from_cuda(ordinal: int) -> str:
    """Ask the CUDA driver. This makes no context, so it takes no memory on the card."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise LookupError(ordinal) from None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(raw, device):
        raise LookupError(ordinal)
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"
