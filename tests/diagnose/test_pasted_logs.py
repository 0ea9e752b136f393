"""Each program's wording, in the forms that people paste, and the advice for the model that failed."""

import io
import json

import pytest

from paddle_memsafe.diagnose.logs import diagnose_log
from paddle_memsafe.diagnose.logtext import skim
from paddle_memsafe.sizes import GIB
from tests.support.logs import BY_CAUSE, gpu_error, trace
from tests.support.reports import as_json

LARGE = gpu_error("5.000000GB", "12.000000GB", "3.000000GB")
MIDDLING = "Out of memory error on GPU 0. Cannot allocate 900.0MB memory on GPU 0, available memory is only 300.0MB.\n"
ARRAY = "Unable to allocate 3.00 GiB for an array with shape {} and data type float32\n"
TORCH = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 1.00 GiB is free. "
HELD = "Of the allocated memory {} GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated."
POOL = (
    "Out of memory error on GPU 0. Cannot allocate 2.0GB memory.\nMemory pool state: total free=1.0MB, largest free "
    "block=1.0MB.\nPaddle memory state: allocated=1.0GB, reserved=2.0GB.\nGPU memory state: available=1.0GB, total=24.0GB."
)
MODELS = "paddlex/inference/models"
DETECTING = f"{MODELS}/text_detection/predictor.py process"
KERNEL_REPORT = "Out of memory: Killed process 7 (gunicorn) total-vm:9000000kB, anon-rss:3145728kB, file-rss:0kB\n"
WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\n"


def findings_in(log):
    return diagnose_log(skim(io.BytesIO(log.encode()), "utf-8"))


DEVICES = {
    "gpu": [
        "XPU Error <-705>, Device memory not enough",
        "XPU memory is not enough",
        "conv2d XDNN Error, XDNN_NO_ENOUGH_WORKSPACE",
        "(External) Hip error(2), out of memory.",
        "MIOPEN_STATUS_ALLOC_FAILED",
        "MLU CNRT error(100100), cnrtErrorNoMem",
        "CUDNN error(4004), CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED.",
        "RuntimeError: CUDA out of memory.",
        "torch.OutOfMemoryError",
        "MPS backend out of memory (MPS allocated: 9.00 GB). Tried to allocate 1.00 GB on private pool.",
    ],
    "cpu": [
        "MemoryError: \n\n" + "-" * 75 + "\n",  # a notebook's rule
        "XPU Error <-706>, CPU memory not enough",
        "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "cv2.error: alloc.cpp:73: error: (-4:Insufficient memory)",
        "OpenBLAS error: Memory allocation still failed after 10 retries, giving up.",
        "DLL load failed: The paging file is too small for this operation to complete.",
        "Fail to allocate jitcode generator (GenBase) CPU memory: size = 4096 .",
    ],
    None: [
        "Exception(3) tid(1a2b) 8007000E 内存资源不足",
        "MemoryError: \n\n" + "-" * 38 + "\n",
        "Error Message Summary:\nResourceExhaustedError: \n```\n",
        "CUDA error(2), out of memory. (at /paddle/memory/allocation/pinned_allocator.cc:45)",
    ],
}


@pytest.mark.parametrize(("log", "device"), [(log, device) for device, logs in DEVICES.items() for log in logs])
def test_the_device_of_each_wording(log, device):
    assert [finding.details["device"] for finding in findings_in(log)] == [device]


@pytest.mark.parametrize(
    ("log", "tool"),
    [
        ("Cannot allocate 2.0MB in npu:0, available 1.0MB, total 32.0GB, used 31.9GB.", "npu-smi"),
        ("ACL error, the error code is : 207001.", "npu-smi"),
        ("XPU Error <-705>, Device memory not enough", "xpu-smi"),
        ("MLU CNRT error(100100), cnrtErrorNoMem", "cnmon"),
        ("(External) Hip error(2), out of memory.", "rocm-smi"),
        ("(External) CUDA error(2), out of memory.", "nvidia-smi"),
    ],
)
def test_advice_names_the_tool_of_the_card(log, tool):
    (finding,) = findings_in(log)
    advice = repr(finding)
    assert {each for each in ("npu-smi", "xpu-smi", "cnmon", "rocm-smi", "nvidia-smi") if each in advice} == {tool}


CASES = [
    # Engines.
    (POOL, "other-process", "20.0 GiB", "batch"),
    (TORCH + HELD.format("2.00"), "other-process", "19.0 GiB", "batch"),
    (TORCH + HELD.format("21.00"), "undecided", "scale those down", "Other processes hold"),
    ("Not enough memory. Please try to increase --mem-fraction-static.", "device-full", "Raise mem-fraction", "vLLM"),
    ("The total number of blocks cannot be less than zero.", "device-full", "FastDeploy could not start", "vLLM"),
    ("CUDA out of memory occurred when warming up sampler", "device-full", "Lower gpu-memory", "Raise"),
    (trace("sglang/srt/a.py forward") + TORCH, "device-full", "max-prefill-tokens", "enable()"),
    (trace("vllm/worker.py load_model") + TORCH, "device-full", "weights", "max-num"),
    ("[ONNXRuntimeError] : 6 : Status Message: bad allocation", "input-too-large", "Scale the input", "enable()"),
    ("DLL load failed while importing a: 页面文件太小", "device-full", "paging file", "free -h"),
    ("    self.pid = os.fork()\nOSError: [Errno 12] Cannot allocate memory", "device-full", "fewer worker", "input"),
    ("Fail to alloc memory of 9000000000000000 size.", "broken-install", "garbled", "CUDA"),
    ("Available memory of 12 is smaller than requested bytes of 900000", "device-full", "gpu_mem_limit", "Other programs"),
    ("Exceeded max size of memory object allocation: requested 5000000000 bytes", "input-too-large", "OpenVINO", "nvidia"),
    (trace("a.py from_pretrained") + "MemoryError:\n\n" + "-" * 38, "device-full", "On a card", "Host memory"),
    # What a bare message proves.
    ("(-4:Insufficient memory) Failed to allocate 2000000000 bytes", "input-too-large", "one image", "batch"),
    (ARRAY.format((6, 3, 48, 900000)), "input-too-large", "text lines", "Scale the image"),
    (ARRAY.format((64, 700, 18385)), "input-too-large", "64 text lines", "masks"),
    (ARRAY.format((100, 2400, 3200)), "input-too-large", "100 masks", "text lines"),
    (ARRAY.format((30000, 26000)), "input-too-large", "26000 pixels wide", "masks"),
    (ARRAY.format((3000000, 256)), "undecided", "3.00 GiB", "pixels"),
    ("magic_pdf.tools: Fail to alloc memory of 40000000 size.", "device-full", "Free some host", "enable()"),
    # The model that failed.
    (trace("paddleocr/_pipelines/pp_structurev3.py predict", DETECTING) + LARGE, "input-too-large", "PPStructureV3(text_det", "formula"),
    ("pipeline = PPStructureV3()\n" + LARGE, "input-too-large", "use_formula_recognition", "PaddleOCR("),
    (trace("paddleocr/_pipelines/seal_recognition.py predict", DETECTING) + LARGE, "input-too-large", "seal_det_limit", "text_det"),
    (trace("paddleocr/_models/base.py predict", DETECTING) + LARGE, "input-too-large", "TextDetection(limit", "text_det"),
    (trace(f"{MODELS}/doc_vlm/modeling/GOT_ocr_2_0.py forward") + LARGE, "input-too-large", "use_chart", "max_pixels"),
    ("PaddleOCRVL()\nException from the 'cv' worker: " + MIDDLING, "input-too-large", "batch_size: 1", "max_pixels"),
    ("用PaddleOCR-VL解析\n" + MIDDLING, "input-too-large", "max_pixels", "det_limit"),
    (trace("PaddleOCR-VL/app.py main", DETECTING) + LARGE, "input-too-large", "det_limit", "max_pixels"),
    ("PaddleOCR-VL\n" + trace("sft.py train") + MIDDLING, "undecided", "during train", "max_pixels"),
    (trace("paddleocr/_pipelines/base.py _create_paddlex_pipeline") + MIDDLING, "device-full", "being loaded", "Scale"),
    (trace("paddleocr/paddleocr.py ocr", "ppstructure/table/predict_structure.py run") + LARGE, "input-too-large", "table=False", "enable()"),
    (trace("paddleocr/paddleocr.py ocr", "utility.py check_and_read") + "MemoryError", "input-too-large", "Split the PDF", "det_limit"),
    ("$ paddlex --serve --pipeline OCR\n" + MIDDLING, "input-too-large", "have them queue", "first steps"),
    (trace("mineru/model/utils/tools/infer/predict_det.py run") + TORCH, "input-too-large", "VIRTUAL_VRAM", "paddle-memsafe run"),
    (trace("deepdoc/vision/ocr.py detect") + "std::bad_alloc", "input-too-large", "No guard", "enable()"),
    ("Stage preprocess failed for run 1, pages [80]: std::bad_alloc", "input-too-large", "Split a long PDF", "enable()"),
    (trace("fastdeploy/vision/ocr/ppocr/a.py predict") + LARGE, "input-too-large", "No guard", "oversize=auto"),
    (trace(f"{MODELS}/formula_recognition/a.py process") + LARGE, "input-too-large", "many crops", "Scale the images"),
    (trace(f"{MODELS}/doc_vlm/a.py process", "torch/nn/a.py forward") + TORCH, "input-too-large", "No guard", "enable()"),
    ("('PP-OCRv5_server_det'\nultra_infer/ort_backend.cc(391) bad allocation", "input-too-large", "det_limit", "enable()"),
    ("(EngineCore_DP0 pid=8) " + TORCH, "device-full", "max-num-seqs", "enable()"),
    # The steps of other trainers.
    ("[Train][Epoch 1/90][Iter: 0/500]lr: 0.1\n" + MIDDLING, "batch-too-large", "first steps", "enable()"),
    ("[TRAIN] Epoch=3/12, Step=2/100, loss=1.2\n" + MIDDLING, "undecided", "Earlier steps fitted", "enable()"),
    ("[TRAIN] Epoch=1/12, Step=9/9\nStart to evaluate(total_samples=3\n" + MIDDLING, "input-too-large", "during eval", "first steps"),
    # A person's words, and a command among them.
    ("训练的时候报错\n" + MIDDLING, "undecided", "during train", "enable()"),
    ("用预训练模型推理时报错\n" + MIDDLING, "input-too-large", "during predict", "train"),
    ("运行 `python tools/train.py -c a.yml` 以后\n" + MIDDLING, "undecided", "dry-run tools/train.py -c a.yml", "`"),
    ("执行python tools/train.py -c a.yml时报错\n" + MIDDLING, "undecided", "--set offload=auto tools/train.py -c a.yml", "报错"),
    ("python tools/train.py -c 报错样本/a.yml\n" + MIDDLING, "undecided", "报错样本/a.yml", "CONFIG"),
    ("python main.py -c a.yaml -o Global.mode=train\n" + MIDDLING, "undecided", "batch is the cause", "enable()"),
    (json.dumps({"log": BY_CAUSE["mask-paste"]}), "mask-paste", "paste=rle", "during train"),
    # Kills.
    ("zsh: killed     python ocr.py\n", "process-killed", "nearly always", "time limit"),
    ("ocr.service: Main process exited, code=killed, status=9/KILL\n", "process-killed", "nearly always", "time limit"),
    ("ocr  Exited (137) 2 minutes ago\n", "process-killed", "nearly always", "time limit"),
    ("进程已结束\uff0c退出代码为 137\n", "process-killed", "nearly always", "time limit"),
    ("WORKER TIMEOUT (pid:7)\nWorker with pid 8 was terminated due to signal 9\n", "process-killed", "kernel", "time limit"),
    ("Memory cgroup out of memory: Killed process 12 (python)\n", "process-killed", "log says", "nearly always"),
    ("Memory cgroup out of memory: Killed process 12 (python)\n", "process-killed", "limit of a container", "held"),
    (KERNEL_REPORT, "process-killed", "was gunicorn, and held 3.00 GiB", "limit of a container"),
    ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\n", "process-killed", "LSF ended", "SIGKILL"),
    ("Your session crashed after using all available RAM.\n", "process-killed", "Colab ended", "SIGKILL"),
    ("Killed\n^CKeyboardInterrupt\n", "process-killed", "nearly always", "time limit"),
    ("timeout: sending signal KILL to command 'python'\nKilled\n", "time-limit", "longer duration", "kernel"),
    ("Pod was active on the node longer than the specified deadline\n", "time-limit", "activeDeadline", "kernel"),
    (WATCHDOG + "Signal 9 (SIGKILL) received by PID 4\n", "time-limit", "NCCL", "kernel"),
    ("Killed\n" + WATCHDOG + "Signal 9 (SIGKILL) received by PID 4\n", "process-killed", "kernel", "NCCL"),
]  # fmt: skip


@pytest.mark.parametrize(("log", "cause", "says", "never"), CASES, ids=range(len(CASES)))
def test_the_cause_and_the_advice(log, cause, says, never):
    (finding,) = findings_in(log)
    text = f"{finding.message} {finding.fix} {[(one.reason, one.check) for one in finding.suspects]}"
    assert (finding.details["cause"], says in text, never in text) == (cause, True, False), text


@pytest.mark.parametrize("line_break", ["\n", "\n> "])
def test_sizes_survive_a_break_inside_a_word(line_break):
    (finding,) = findings_in(LARGE.replace("available", f"avail{line_break}able"))
    assert finding.details["free"] == 3 * GIB


@pytest.mark.parametrize(
    "log",
    [
        "^CGracefully stopping... (press Ctrl+C again to force)\nocr-1 exited with code 137\n",
        trace("a.py stop") + "    os.kill(pid, signal.SIGKILL)\nProcessLookupError: [Errno 3] No such process\n",
        trace("a.py run") + "    except torch.cuda.OutOfMemoryError:\nAttributeError: cuda\n",
        trace("a.py run") + '    if "CUDA out of memory" in error:\nTypeError: not iterable\n',
        "XPU Error <-707>, Invalid parameter\n",
        WATCHDOG,
    ],
    ids=range(6),
)
def test_no_memory_diagnosis(log):
    assert findings_in(log) == []


def test_an_error_of_onednn_is_not_called_unrelated_to_memory(tmp_path):
    (tmp_path / "job.log").write_text("RuntimeError: could not create a primitive\n")
    output = as_json("explain", tmp_path / "job.log")
    assert (output["findings"], "oneDNN" in json.dumps(output)) == ([], True)
