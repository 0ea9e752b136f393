"""A card's memory as the driver sees it, other processes included. Every difference between drivers ends here."""

from __future__ import annotations

import ctypes
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from .readings import CardReading

__all__ = ["NvmlDevice", "selected_ordinal"]


def selected_ordinal() -> int:
    """The CUDA ordinal that Paddle's launcher gave this rank, else 0."""
    first = os.environ.get("FLAGS_selected_gpus", "").split(",")[0].strip()  # noqa: SIM112
    return int(first) if first.isdigit() else 0


class NvmlDevice:
    """The card or MIG slice behind a CUDA ordinal. NVML numbers cards its own way and ignores `CUDA_VISIBLE_DEVICES`."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._open()

    @classmethod
    def find(cls, ordinal: int | None = None) -> NvmlDevice | None:
        """None without a driver or such a card, or if it cannot be told from the other cards."""
        try:
            return cls(selected_ordinal() if ordinal is None else ordinal)
        except (pynvml.NVMLError, LookupError):
            return None

    def read(self, pids: Collection[int] = ()) -> CardReading | None:
        """Processes that are not in `pids` count as others. A device with unified memory has no reading."""
        if self._pid != os.getpid():
            self._open()
        try:
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=0x02000028)  # v2 leaves out the driver's
            except (pynvml.NVMLError_FunctionNotFound, TypeError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError_NotSupported:
            return None
        sizes, others = self.processes(), None
        if None not in sizes.values() and any(pid in pids for pid in sizes):
            others = sum(size or 0 for pid, size in sizes.items() if pid not in pids)
        return CardReading(memory.used, memory.free, memory.total, others)

    def uuid(self) -> str | None:
        """The same in every process, whichever cards it can see."""
        with suppress(pynvml.NVMLError):
            return str(pynvml.nvmlDeviceGetUUID(self._handle))
        return None

    def read_or_none(self) -> CardReading | None:
        with suppress(pynvml.NVMLError):
            return self.read()
        return None

    def processes(self) -> dict[int, int | None]:
        """The bytes that each process holds on the card, by pid. None where the driver hides them."""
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
    cards = _list_cards()
    if any(card.slices is not None for card in cards):
        # CUDA computes on a MIG slice. A container is given one without `CUDA_VISIBLE_DEVICES` naming it.
        devices = [device for card in cards for device in ([card.handle] if card.slices is None else card.slices)]
        if len(devices) == 1 and entry == "0":
            return devices[0]
        return _with_uuid(devices, _uuid_from_cuda(ordinal, "cuDeviceGetUuid_v2"))
    handles = [card.handle for card in cards]
    if entry.startswith("GPU-"):
        return _with_uuid(handles, entry[len("GPU-") :])
    # NVML goes by PCI bus. CUDA puts the fastest first, which is the same order only among equal cards.
    same_order = len({card.name for card in cards}) <= 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    # CUDA may or may not count a card that NVML refuses, so the numbers after such a card prove nothing.
    number = int(entry)
    if same_order and number < len(cards) and cards[number].index_in_nvml == number:
        return handles[number]
    return _with_uuid(handles, _uuid_from_cuda(ordinal, "cuDeviceGetUuid"))


class _ListedCard(NamedTuple):
    index_in_nvml: int
    handle: Any
    name: str
    slices: list[Any] | None
    """Handles of the MIG slices that this process may see; None if the card is not in MIG mode."""


def _list_cards() -> list[_ListedCard]:
    """The cards that answer. One that has fallen off the bus, or that a scheduler gave to another job, is left out."""
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards.append(_ListedCard(index, handle, pynvml.nvmlDeviceGetName(handle), _mig_slices(handle)))
    return cards


def _mig_slices(card: Any) -> list[Any] | None:
    try:
        current_mode, _ = pynvml.nvmlDeviceGetMigMode(card)
    except pynvml.NVMLError:  # a card or a driver without MIG
        return None
    if current_mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # an empty place, or another container's slice
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return slices


def _with_uuid(handles: list[Any], prefix: str) -> Any:
    """The device whose UUID, after `GPU-` or `MIG-`, starts with `prefix`. CUDA accepts a prefix too."""
    for handle in handles:
        with suppress(pynvml.NVMLError):
            name = pynvml.nvmlDeviceGetUUID(handle)
            if (name.decode() if isinstance(name, bytes) else name).partition("-")[2].startswith(prefix):
                return handle
    raise LookupError(prefix)


def _uuid_from_cuda(ordinal: int, function: str) -> str:
    """Ask the CUDA driver. This makes no context, so it takes no memory on the card.

    On a MIG slice, the `function` cuDeviceGetUuid names the parent card, and cuDeviceGetUuid_v2 names the slice.
    """
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        get_uuid = getattr(cuda, function)
    except (OSError, AttributeError):
        raise LookupError(ordinal) from None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
        raise LookupError(ordinal)
    return str(uuid.UUID(bytes=raw.raw))
