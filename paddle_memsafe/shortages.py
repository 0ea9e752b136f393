"""Recognises the ways that Paddle, NumPy, PyTorch and the inference engines say that memory ran out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from .errors import BudgetError
from .sizes import parse_bytes
from .terms import DeviceKind, Refusal

__all__ = [
    "Reporter",
    "Shortage",
    "error_chain",
    "has_other_causes",
    "is_first_sighting",
    "parse_shortage",
    "rule_out_shortage",
    "shortage_behind",
    "shortage_of",
    "shortage_places",
]

_SEEN = "memsafe_explained"
_RULED_OUT = "memsafe_had_room"
_ONEDNN_FAILED = r"could not create a (?:primitive|memory object)(?! descriptor)"


class Reporter(Enum):
    """Who wrote the message, where that bears on the cause."""

    DRIVER = auto()
    """The card's driver or a library, and not the allocator of tensors."""
    SYSTEM = auto()
    """The operating system refused a call, such as one that starts a process or loads a library."""
    OPENCV = auto()
    PINNED = auto()
    """CUDA could not lock host memory, which it also fails to do when the card is full."""
    PADDLE_CUT_OFF = auto()
    """Paddle's error, without the part that names the device."""
    ONNX_RUNTIME = auto()
    """It says the same on the host and on a card."""
    ONNX_LIMIT = auto()
    """ONNX Runtime's arena has reached the limit that it was given."""
    OPENVINO_LIMIT = auto()
    """A GPU's limit on the size of one buffer."""
    TENSORRT = auto()
    VLLM_CACHE = auto()
    VLLM_SHARE = auto()
    VLLM_WARM_UP = auto()
    SGLANG_CACHE = auto()
    FASTDEPLOY_CACHE = auto()


_OF_EITHER_DEVICE = (Reporter.ONNX_RUNTIME, Reporter.ONNX_LIMIT, Reporter.PADDLE_CUT_OFF, Reporter.PINNED)


@dataclass(frozen=True)
class Shortage:
    """A failed allocation. Sizes that the message does not give are None."""

    device: DeviceKind
    requested: int | None = None
    used: int | None = None
    """On the whole card, other processes included."""
    free: int | None = None
    total: int | None = None
    own: int | None = None
    """Held by the process that failed."""
    limit: int | None = None
    """The limit on that process's share of the card."""
    budget: int | None = None
    """What a guard allowed, if it refused the request before trying it."""
    refusal: Refusal | None = None
    """Why a guard refused it."""
    refusal_text: str = ""
    is_array: bool = False
    """Whether it was NumPy that asked."""
    array_shape: tuple[int, ...] = ()
    tensors: int | None = None
    """Held by the tensors of the process that failed, without its cache."""
    reporter: Reporter | None = None
    card_family: str | None = None
    """A key of `_CARD_FAMILIES`, if the message is not CUDA's."""

    @property
    def is_device_known(self) -> bool:
        """If not, `device` is only a guess."""
        return self.device is DeviceKind.GPU or self.reporter not in _OF_EITHER_DEVICE

    @property
    def is_onnx_runtime(self) -> bool:
        return self.reporter in (Reporter.ONNX_RUNTIME, Reporter.ONNX_LIMIT)

    @property
    def capacity(self) -> int | None:
        """The size of the card."""
        return self.total or (self.used + self.free if self.used is not None and self.free is not None else None)


def _size(name: str) -> str:
    return rf"(?P<{name}>[0-9]{{1,24}}\.?[0-9]{{0,12}} ?(?:[kKMGTPE]i?B|B|bytes))"


class _Wording(NamedTuple):
    device: DeviceKind
    pattern: re.Pattern[str]
    reporter: Reporter | None


def _wording(device: DeviceKind, pattern: str, reporter: Reporter | None = None) -> _Wording:
    """A space in `pattern` stands for any white space, or none, since pasting a log moves its line breaks."""
    return _Wording(device, re.compile(pattern.replace(" ?", r"\s?").replace(" ", r"\s{0,200}")), reporter)


_GPU, _CPU = DeviceKind.GPU, DeviceKind.CPU
_COUNT = r"(?P<count>[0-9]{1,24})"
_TORCH = rf"(?:CUDA|HIP|NPU) out of memory\. Tried to allocate {_size('requested')}"
# The most detailed come first. A new one needs a word in `diagnose.logtext._SHORTAGE_SIGNS` too.
_WORDINGS = [
    _wording(_GPU, r"out of memory occurred when warming up", Reporter.VLLM_WARM_UP),
    _wording(
        _GPU,
        rf"Cannot allocate {_size('requested')} memory\. Memory pool state:(?s:.{{0,200}}?)"
        rf"allocated={_size('tensors')}, reserved={_size('own')}\. "
        rf"GPU memory state: available={_size('free')}, total={_size('total')}",
    ),
    _wording(
        _GPU,
        rf"Cannot allocate {_size('requested')} memory on (?:[A-Z]{{3}} |[a-z_]{{1,24}}:)\d{{1,4}},"
        rf"(?: {_size('used')} memory has been allocated"
        rf"(?:\s?\(actual using allocated memory {_size('tensors')}\))? and)? available memory is only {_size('free')}",
    ),
    _wording(
        _GPU,
        rf"Cannot allocate {_size('requested')} in \w{{1,24}}:\d{{1,4}}, available {_size('free')}, "
        rf"total {_size('total')}",
    ),
    _wording(
        _GPU,
        rf"Out of memory error on \w{{1,24}} \d{{1,4}}\. total memory is {_size('total')}, "
        rf"used memory is {_size('used')}, available memory is only {_size('free')}",
    ),
    _wording(
        _GPU,
        rf"{_TORCH} \([GN]PU \d{{1,4}}; {_size('total')} total capacity;"
        rf"[^;]{{0,60}}; {_size('free')} free(?:;(?:[^;]{{0,30}}allowed;)? {_size('own')} reserved)?",
    ),
    _wording(
        _GPU,
        rf"{_TORCH}\. GPU(?: \d{{1,4}})? has a total capaci?ty of "
        rf"{_size('total')} of which {_size('free')} is free\.(?:.{{0,600}}?this process has {_size('own')}"
        rf"|.{{0,600}}?allocated memory {_size('tensors')} is allocated by PyTorch,.{{0,200}}?"
        rf"and {_size('cached')} is reserved)?",
    ),
    _wording(_GPU, rf"(?:Cannot|(?:CUDA|HIP|NPU) out of memory\. Tried to) allocate {_size('requested')}"),
    _wording(_GPU, rf"MPS backend out of memory(?:.{{0,200}}?Tried to allocate {_size('requested')})?"),
    _wording(_GPU, r"Please try to increase --mem-fraction-static", Reporter.SGLANG_CACHE),
    _wording(_GPU, r"total number of blocks cannot be less than zero", Reporter.FASTDEPLOY_CACHE),
    _wording(
        _GPU,
        r"No available memory for the cache blocks|larger than the available KV cache memory"
        r"|tokens that can be stored in KV cache|not enough GPU memory available to serve|Available KV cache memory: -[0-9]",
        Reporter.VLLM_CACHE,
    ),
    _wording(_GPU, r"is less than desired GPU memory utilization", Reporter.VLLM_SHARE),
    _wording(_GPU, rf"OutOfMemory \(Requested size was {_COUNT} bytes", Reporter.TENSORRT),
    _wording(_GPU, rf"Requested amount of GPU memory \({_COUNT} bytes\) could not be allocated", Reporter.TENSORRT),
    _wording(_GPU, r"Error Code 2: OutOfMemory|Cuda Runtime \(out of memory\)", Reporter.TENSORRT),
    _wording(_GPU, rf"max size of memory object allocation: [Rr]equested {_COUNT} bytes", Reporter.OPENVINO_LIMIT),
    _wording(_CPU, rf"Failed to allocate memory for requested buffer of size {_COUNT}", Reporter.ONNX_RUNTIME),
    _wording(_CPU, rf"is smaller than requested bytes of {_COUNT}", Reporter.ONNX_LIMIT),
    _wording(_CPU, r"tid\([0-9a-f]{1,8}\) 8007000E|8007000E Not enough memory", Reporter.ONNX_RUNTIME),  # DirectML
    _wording(
        _GPU,
        r"Out of memory error on (?:GPU|[a-zA-Z_]{1,24}[:\s]\d)|MLU CNRT error\(100100\)|CNNL_STATUS_ALLOC_FAILED"
        r"|ACL error, the error code is : 207001|Device memory not enough|XPU memory is not enough"
        r"|XDNN_NO_ENOUGH_WORKSPACE",
    ),
    _wording(
        _GPU,
        r"(?:CUDA|Hip|HIP) error(?:\(2\),|:) out of memory|CUDA failure 2:"
        r"|(?:CUDNN|CUBLAS|MIOPEN|HIPBLAS)_STATUS_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
        r"|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|Not enough available GPU memory",
        Reporter.DRIVER,
    ),
    # Not in source code that looks for these.
    _wording(
        _GPU, r"""(?<!["'])(?:CUDA|HIP|NPU) out of memory|(?<!except\s)(?<!\()torch\.(?:cuda\.)?OutOfMemoryError"""
    ),
    _wording(_CPU, rf"Fail to alloc memory of {_COUNT} size"),
    _wording(_CPU, rf"Insufficient memory(?:\) | \()Failed to allocate {_COUNT} bytes", Reporter.OPENCV),
    _wording(_CPU, rf"(?:you tried|Failed) to allocate {_COUNT} bytes"),
    _wording(
        _CPU,
        rf"Unable to allocate {_size('requested')} (?P<array>for an array)"
        r"(?: with shape \((?P<shape>[0-9,\s]{1,120})\))?",
    ),
    _wording(
        _CPU,
        r"\[Errno 12\]|\[WinError 1455\]|paging file is too small|页面文件太小|fork: Cannot allocate memory"
        r"|OpenBLAS error: Memory allocation still failed",
        Reporter.SYSTEM,
    ),
    _wording(
        _CPU,
        r"std::bad_alloc|bad allocation|\(-4:Insufficient memory\)|>, CPU memory not enough"
        r"|CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED|Fail to allocate jitcode",
    ),
    _wording(_CPU, _ONEDNN_FAILED),
    # The message was cut off, but the C++ frames before it were not.
    _wording(_GPU, r"MemoryError:?[\s`-]{0,400}C\+\+ Traceback(?s:.{0,8000}?)(?:CUDAAllocator|GPUContext)"),
    _wording(_CPU, r"MemoryError(?::?[\s`-]{0,400}C\+\+ Traceback|:\s{1,20}-{38}(?!-))", Reporter.PADDLE_CUT_OFF),
    _wording(_CPU, r"ResourceExhaustedError:?[\s`]{0,20}\Z", Reporter.PADDLE_CUT_OFF),
    # Not in source code, nor in the TypeError with which Paddle fails to rebuild a loader worker's error.
    _wording(_CPU, r"(?<!except\s)(?<![(,])(?<!,\s)(?<!(?:orch|cuda|ions)\.OutOf)MemoryError(?!\.__init__)"),
]
_CARD_FAMILIES = {
    "npu": r"\bnpu\b|ACL\s*error",
    "mlu": r"\bmlu\b|CNNL_",
    "xpu": r"\bxpu\b|XDNN_|Device\s*memory\s*not",
    "rocm": r"\bhip|MIOPEN_",
}
_LIMIT = re.compile(rf"{_size('limit')}\s?allowed;")  # PyTorch's, under `set_per_process_memory_fraction`


def parse_shortage(text: str) -> Shortage | None:
    """The most detailed out-of-memory message in `text`, however its lines were wrapped."""
    for device, pattern, reporter in _WORDINGS:
        if match := pattern.search(text):
            found = {key: value for key, value in match.groupdict().items() if value}
            if "count" in found:
                return Shortage(device, int(found["count"]), reporter=reporter)
            is_array = bool(found.pop("array", None))
            shape = tuple(map(int, re.findall("[0-9]{1,24}", found.pop("shape", ""))))
            sizes: dict[str, Any] = {key: parse_bytes(value) for key, value in found.items()}
            if "cached" in sizes:
                sizes["own"] = sizes["tensors"] + sizes.pop("cached")
            if limit := _LIMIT.search(text, match.start(), match.start() + 1000):
                sizes["limit"] = parse_bytes(limit["limit"])
            family = _card_family(text[match.start() : match.end() + 40]) if device is _GPU else None
            return Shortage(
                device, is_array=is_array, array_shape=shape, reporter=reporter, card_family=family, **sizes
            )
    return None


def _card_family(message: str) -> str | None:
    return next((family for family, signs in _CARD_FAMILIES.items() if re.search(signs, message, re.IGNORECASE)), None)


def shortage_places(text: str) -> list[int]:
    """Where each out-of-memory message in `text` starts. One failure often prints several."""
    return [match.start() for wording in _WORDINGS for match in wording.pattern.finditer(text)]


def shortage_of(error: BaseException) -> Shortage | None:
    """Whether an exception means that memory ran out. Its type varies with the version and the call site."""
    if _RULED_OUT in vars(error):
        return None
    if isinstance(error, BudgetError):
        device = DeviceKind.GPU if error.device == DeviceKind.GPU else DeviceKind.CPU
        return Shortage(device, error.needed, budget=error.budget, refusal=error.refusal, refusal_text=str(error))
    if isinstance(error, MemoryError):
        return parse_shortage(str(error)) or Shortage(DeviceKind.CPU)
    # OpenCV's error class derives from Exception alone.
    if isinstance(error, (OSError, RuntimeError, SystemError)) or type(error).__module__ == "cv2":
        return parse_shortage(str(error))
    return None


def has_other_causes(error: BaseException) -> bool:
    """Whether the error may mean something else. oneDNN says the same of a failed allocation and of a bad argument."""
    return not isinstance(error, MemoryError) and re.search(_ONEDNN_FAILED, str(error)) is not None


def rule_out_shortage(error: BaseException) -> None:
    """Note that there was ample memory when `error` was raised, so that nothing retries it or blames memory for it."""
    vars(error)[_RULED_OUT] = True


def shortage_behind(error: BaseException) -> Shortage | None:
    """`shortage_of` this exception, or of one that it was raised from."""
    return next(filter(None, map(shortage_of, error_chain(error))), None)


def is_first_sighting(error: BaseException, observer: str = "process") -> bool:
    """Whether `observer` has not asked about this failure before. Nested loops and exit hooks all see the same one."""
    source = next(filter(shortage_of, error_chain(error)), error)
    observers = vars(source).setdefault(_SEEN, set())
    is_first = observer not in observers
    observers.add(observer)
    return is_first


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, then the earlier ones that its traceback would show."""
    visited = set()
    link: BaseException | None = error
    while link is not None and id(link) not in visited:
        visited.add(id(link))
        yield link
        link = link.__cause__ if link.__suppress_context__ else link.__context__
