"""Logs in the shapes that the trainers print, written for these tests."""


def trace(*frames):
    lines = (
        f'  File "/home/me/{file}", line 42, in {name}\n    out = step(x)\n' for file, name in map(str.split, frames)
    )
    return "Traceback (most recent call last):\n" + "".join(lines)


def gpu_error(requested, used, free):
    return (
        "MemoryError: \n\n--------------------------------------\nC++ Traceback (most recent call last):\n"
        "0   paddle::memory::allocation::CUDAAllocator::AllocateImpl(unsigned long)\n\nResourceExhaustedError: \n\n"
        f"Out of memory error on GPU 0. Cannot allocate {requested} memory on GPU 0, {used} memory has been allocated "
        f"and available memory is only {free}.\n"
    )


def ppdet_steps(count, megabytes=lambda step: 6400):
    return "[03/01 10:00:00] ppdet.utils.checkpoint INFO: 加载权重 Finish loading model weights\n" + "".join(
        f"[03/01 10:00:09] ppdet.engine INFO: Epoch: [{step // 1000}] [{step % 1000:4}/1000] loss: 1.25 ips: 4.1 images/s, "
        f"max_mem_reserved: {megabytes(step) + 600} MB, max_mem_allocated: {megabytes(step)} MB\n"
        for step in range(0, count, 20)
    )


def ppocr_steps(count):
    return "[2025/03/01 10:00:00] ppocr INFO: train with paddle 2.6.1 and device Place(gpu:0) 数据集\n" + "".join(
        f"[2025/03/01 10:00:09] ppocr INFO: epoch: [1/500], global_step: {step}, loss: 2.5, "
        "max_mem_reserved: 5200 MB, max_mem_allocated: 4700 MB\n"
        for step in range(10, count, 10)
    )


def mm_steps(count, megabytes):
    return "".join(
        f"03/01 10:00:09 - mmengine - INFO - Epoch(train)  [{step // 3712 + 1}][{step % 3712:4}/3712]  time: 0.9  "
        f"memory: {megabytes(step):.0f}  loss: 1.5\n"
        for step in range(50, count, 50)
    )


TRAIN = ("tools/train.py main", "ppdet/engine/trainer.py train")
EVAL = (*TRAIN, "ppdet/engine/trainer.py _eval_with_loader")
DB_START = "model = dict(type='DBNet') 模型\nbase.py:7: RuntimeWarning: invalid value encountered in sqrt\n"
DB_STEPS = DB_START + mm_steps(3000, lambda step: 6800 + step % 7)
TORCH_ERROR = (
    "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 128.00 MiB (GPU 0; 79.21 GiB total capacity; "
    "76.90 GiB already allocated; 60.00 MiB free; 77.40 GiB reserved in total by PyTorch)\n"
)
STALL = "W0301 10:00:09.000000 77 sampler.cpp:194] bvar is busy at sampling for 2 seconds!\n"
BY_CAUSE = {
    "mask-paste": ppdet_steps(1000)
    + trace(*EVAL, "ppdet/modeling/post_process.py __call__", "ppdet/modeling/post_process.py paste_mask")
    + gpu_error("9.098816GB", "35.210000GB", "4.370000GB"),
    "input-too-large": ppocr_steps(1500)
    + "eval model::   0%|          | 0/80 [00:00<?, ?it/s]\r"
    + trace(
        "tools/train.py main", "tools/program.py train", "tools/program.py eval", "ppocr/heads/det_db_head.py forward"
    )
    + gpu_error("3.158203GB", "13.315369GB", "2.386902GB"),
    "process-killed": DB_STEPS + "Killed\n",
    "worker-killed": DB_STEPS
    + trace("tools/train.py main", "torch/utils/data/dataloader.py _try_get_data")
    + "RuntimeError: DataLoader worker (pid 4711) is killed by signal: Killed. \n"
    + trace("torch/distributed/launch.py main")
    + "ChildFailedError: exitcode: 1\n",
    "leak": mm_steps(20360, lambda step: 5400 + 3.6 * step + step * 7919 % 300)
    + trace("mmengine/runner/runner.py train", "mmdet3d/models/point_rpn_head.py get_targets")
    + TORCH_ERROR,
    "shared-memory": ppocr_steps(30)
    + "ERROR: Unexpected BUS error encountered in DataLoader worker. This might be caused\n",
    "other-process": ppdet_steps(3000) + trace(*TRAIN) + gpu_error("240.000000MB", "39.500000GB", "80.000000MB"),
    "batch-too-large": ppdet_steps(0) + trace(*TRAIN) + gpu_error("1.200000GB", "15.100000GB", "600.000000MB"),
    "broken-install": trace(*TRAIN) + gpu_error("15.999999EB", "1.100000GB", "14.600000GB"),
    "polygon": ppocr_steps(90)
    + trace("ppocr/data/simple_dataset.py __getitem__", "ppocr/data/imaug/make_border_map.py draw_border_map")
    + "MemoryError: Unable to allocate 13.5 GiB for an array with shape (4, 30100, 30100)\n",
    "device-full": gpu_error("2.000000MB", "7.780000GB", "1.250000MB"),
    "dense-ground-truth": ppdet_steps(300)
    + trace(*TRAIN, "ppdet/modeling/assigners/atss_assigner.py forward")
    + gpu_error("4.000000GB", "12.000000GB", "3.700000GB"),
    "undecided": gpu_error("900.000000MB", "7.500000GB", "300.000000MB"),
}
HARMLESS = [
    "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Got invalid dimensions for input: x\n",
    "[TRT] [E] Error Code 4: Internal Error (Network must have at least one output)\n",
    "INFO Available KV cache memory: 9.20 GiB\nINFO GPU KV cache size: 52,000 tokens\nKeyError: 'image'\n",
    "ImportError: libgomp.so.1: cannot allocate memory in static TLS block\n",
    "OSError: (External) ACL error, the error code is : 500002.\n",
    ppdet_steps(9000, lambda step: 6400 + int(step**0.3 * 40)),
    ppdet_steps(9000, lambda step: 6400 + 3000 * (step > 4000)),
    DB_STEPS,
    ppdet_steps(500) + trace(*EVAL) + "    except MemoryError:\nKeyError: 'gt_poly'\n",
    ppdet_steps(500) + trace(*TRAIN) + "SystemError: (Fatal) Blocking queue is killed because the data reader raises\n",
    ppdet_steps(500) + "RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault.\n",
    ppdet_steps(100) + STALL + ppdet_steps(500),
    STALL + trace(*TRAIN) + "ValueError: (InvalidArgument) The shapes differ\n",
    trace(*TRAIN) + "KeyError: 'image'\nLAUNCH ERROR Container failed !!!\nLAUNCH INFO Exit code 1\n",
    "OSError: (External) CUDA error(700), an illegal memory access was encountered.\n",
    "OSError: (External) CUDNN error(4), CUDNN_STATUS_INTERNAL_ERROR.\n",
    "FatalError: `Segmentation fault` is detected by the operating system.\nLAUNCH INFO Exit code -11\n",
]
