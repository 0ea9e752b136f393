"""`explain` reads the failure and not the file, and words each fix for the program that failed."""

import json

import pytest

from paddle_memsafe.cli import main
from paddle_memsafe.findings import Finding
from paddle_memsafe.sizes import MIB
from tests.support.logs import BY_CAUSE, EVAL, STALL, TORCH_ERROR, TRAIN, gpu_error, mm_steps, ppdet_steps, trace
from tests.support.process import python
from tests.support.reports import as_json

LARGE = gpu_error("3.000000GB", "14.000000GB", "1.700000GB")
SMALL = gpu_error("4.000000MB", "15.690000GB", "3.000000MB")
OCR_TRAIN = ("tools/train.py main", "tools/program.py train")
OCR_EVAL = (*OCR_TRAIN, "tools/program.py eval")


@pytest.fixture
def first(tmp_path):
    """The worst finding in a log."""

    def explain(log):
        (tmp_path / "job.log").write_text(log, encoding="utf-8")
        return as_json("explain", tmp_path / "job.log")["findings"][0]

    return explain


def ranked(finding):
    return [suspect["cause"] for suspect in finding["suspects"]]


@pytest.mark.parametrize(
    "later",
    [
        "$ ls\ninfer.py predict_det.py\n",
        ppdet_steps(40),
        trace("tools/infer.py main") + "KeyError: 'x'\n",
        "$ python tools/infer.py -c other.yml\nWhy is it out of memory?\n",
    ],
)
@pytest.mark.parametrize("cause", ["input-too-large", "other-process", "leak"])
def test_later_text_changes_nothing(first, cause, later):
    assert first(BY_CAUSE[cause] + later) == first(BY_CAUSE[cause])


def test_the_last_of_two_failures_is_explained_with_its_own_sizes(first):
    finding = first(BY_CAUSE["mask-paste"] + BY_CAUSE["batch-too-large"])
    assert (finding["cause"], finding["bytes"]) == ("batch-too-large", first(BY_CAUSE["batch-too-large"])["bytes"])


def test_a_traceback_that_the_run_outlived_is_not_the_failing_one(first):
    log = trace(*EVAL) + "KeyError: 'x'\n" + ppdet_steps(900).partition("\n")[2] + "what():  std::bad_alloc\n"
    assert first(log)["phase"] == "train"


def test_the_device_comes_from_cpp_frames_when_the_message_is_cut_off(first):
    cut = LARGE.partition("ResourceExhausted")[0]
    assert first(trace(*EVAL) + cut)["device"] == "gpu"
    assert first(trace(*EVAL) + "MemoryError\n$ grep CUDAAllocator old.log\n")["device"] == "cpu"


@pytest.mark.parametrize(
    ("before", "cause", "likeliest"),
    [
        ("A line of the log that says nothing of any step, and is quite long\n", "undecided", "batch-too-large"),
        ("[INFO]\t[TRAIN] epoch: 4, iter: 700/9000, loss: 0.3\n", "undecided", "input-too-large"),
        ("ppocr INFO: epoch: [3/90], iter: 700, lr: 0.001\n", "undecided", "input-too-large"),
        (ppdet_steps(0), "batch-too-large", None),
        (ppdet_steps(900) + ppdet_steps(0), "batch-too-large", None),
    ],
)
def test_no_step_line_does_not_mean_step_0(first, before, cause, likeliest):
    finding = first(before + trace(*TRAIN) + LARGE)
    assert (finding["cause"], ranked(finding)[0] if "suspects" in finding else None) == (cause, likeliest)


@pytest.mark.parametrize(
    ("log", "cause", "says"),
    [
        (gpu_error("40.000000GB", "9.000000GB", "2.000000GB"), "input-too-large", "larger than the whole card"),
        (trace(*EVAL) + SMALL, "device-full", "nvidia-smi"),
        (trace("tools/infer/utility.py create_predictor") + LARGE, "device-full", "being loaded"),
        (trace(*TRAIN, "ppdet/utils/checkpoint.py save_model") + "MemoryError\n", "device-full", "incomplete"),
        ("/post_process.py, line 9, in paste_mask\n" + LARGE, "mask-paste", "paste=rle"),
        ("first_bs : 128\n" + trace(*OCR_TRAIN) + LARGE, "batch-too-large", "Train.sampler.first_bs=64"),
        (
            "batch_size_per_card : 1\nbatch_size_per_card : 16\n" + trace(*OCR_TRAIN) + LARGE,
            "batch-too-large",
            "card=8",
        ),
        ("DetResizeForTest : None\n" + trace(*OCR_EVAL) + LARGE, "input-too-large", "no limit"),
        ("batch_size: 1\nval_dataset:\n" + gpu_error("40.0GB", "9.0GB", "2.0GB"), "input-too-large", "is_slide"),
        ("Error: (Unavailable) Memory map failed when create shared memory.\n", "shared-memory", "--shm-size"),
        ("LAUNCH INFO Exit code -9\n" + "a later line\n" * 200, "process-killed", "dmesg"),
        ("rank 1 status failed cmd ['python', '-u', 't.py'] code -9 log w.1\n", "process-killed", "launch t.py"),
        (STALL + "Killed\n", "process-killed", "bvar"),
        (ppdet_steps(100) + STALL, None, "bvar"),
        (STALL + trace(*TRAIN) + "RuntimeError: DataLoader 2 workers exit unexpectedly\n", None, "bvar"),
    ],
)
def test_what_little_a_log_proves(first, log, cause, says):
    finding = first(log)
    assert finding.get("cause") == cause
    assert says in json.dumps(finding)


def test_a_short_rise_is_a_leak_only_if_it_is_even_and_fills_the_card(first):
    def ending(megabytes):
        return first(mm_steps(250, megabytes) + trace("mmengine/runner/runner.py train") + TORCH_ERROR)["cause"]

    assert ending(lambda step: 78000 + 3 * step) == "leak"
    assert ending(lambda step: 20000 + 3 * step) != "leak"
    assert ending(lambda step: 78000 + step // 50 + 600 * (step > 120)) != "leak"


@pytest.mark.parametrize(
    ("before", "frame", "is_guessed"),
    [
        ("name : PFHeadLocal\n", "ppocr/necks/db_fpn.py forward", True),
        ("name : DBHead\n", "ppocr/heads/det_db_head.py forward", False),
        ("", "ppocr/backbones/rec_svtrnet.py forward", False),
    ],
)
def test_a_size_is_guessed_only_for_a_known_model(first, before, frame, is_guessed):
    assert ("megapixels" in first(before + trace(*OCR_EVAL, frame) + LARGE)["message"]) == is_guessed


@pytest.mark.parametrize(
    ("frames", "says"),
    [
        (["paddleocr/paddleocr.py ocr", "paddleocr/tools/infer/predict_det.py predict"], "(det_limit_side_len="),
        (["paddleocr/paddleocr.py ocr", "paddleocr/tools/infer/predict_rec.py __call__"], "(rec_batch_num=1)"),
        (["paddlex/inference/models/text_detection/predictor.py process"], "(text_det_limit_side_len="),
        (["tools/infer/predict_det.py predict", "ppocr/data/imaug/operators.py __call__"], "--det_limit_side_len"),
        (["deploy/python/infer.py predict"], "infer_cfg.yml"),
        (["mmengine/runner/loops.py run_iter", "mmdet/models/base.py test_step"], "Resize"),
    ],
)
def test_a_fix_suits_its_reader(first, frames, says):
    finding = first(trace(*frames) + LARGE)
    assert says in finding["fix"]
    assert [word for word in ("-c CONFIG", "dry-run", "PP-OCR") if word in json.dumps(finding)] == []


def test_an_exported_mask_model_is_told_to_export_again(first):
    log = (
        trace("deploy/python/infer.py predict")
        + 'In user code:\n  File "ppdet/post_process.py", line 9, in paste_mask\n'
    )
    assert "export=small-masks" in first(log + LARGE)["fix"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("(env) me@box:~$ python -u tools/train.py -c 'my job.yml' --eval > a.log 2>&1 &", "tools/train.py -c 'my job.yml' --eval"),
        ("PS D:\\> python.exe .\\tools\\train.py -c .\\job.yml\r", "./tools/train.py -c ./job.yml"),
        ("!python3 tools/train.py \\\n  -c job.yml \\\n  --eval", "tools/train.py -c job.yml --eval"),
        ("python -m paddle.distributed.launch --gpus 0,1 tools/train.py", "-m paddle.distributed.launch --gpus 0,1 tools/train.py"),
        ("paddle-memsafe run --set paste=off --set budget=1GiB tools/train.py", "--set budget=1GiB tools/train.py"),
        ("python tools/train.py -c 'a;b*.yml'", "tools/train.py -c 'a;b*.yml'"),
        ("python tools/train.py -c $CONFIG", "tools/train.py -c CONFIG --eval"),
        ("python split_data.py --all", "tools/train.py -c CONFIG --eval"),
    ],
)  # fmt: skip
def test_the_fix_repeats_the_users_command(first, typed, expected):
    frames = trace("tools/train.py <module>", *EVAL, "ppdet/modeling/post_process.py paste_mask")
    assert first(f"{typed}\n{frames}{LARGE}")["fix"] == f"paddle-memsafe run --set paste=rle {expected}"


def test_a_killed_inference_is_not_told_of_loaders(first):
    finding = first("$ python tools/infer_mot.py -c a.yml --video_file=b.mp4\nKilled\n")
    assert (ranked(finding)[0], "worker" in json.dumps(finding)) == ("leak", False)


def test_suspects_are_shown_with_their_checks(tmp_path, capsys):
    log = "$ python tools/train.py -c '<b>.yml'\n" + ppdet_steps(900) + trace(*TRAIN)
    (tmp_path / "job.log").write_text(log + gpu_error("3.000000GB", "7.000000GB", "1.000000GB"), encoding="utf-8")
    main(["explain", str(tmp_path / "job.log"), "--html", str(tmp_path / "r.html")])
    assert "Check: paddle-memsafe scan -c '<b>.yml'\n" in capsys.readouterr().out
    assert "Check: <code>paddle-memsafe scan -c &#39;&lt;b&gt;.yml" in (tmp_path / "r.html").read_text()


def test_suspects_survive_a_record_and_damaged_ones_are_refused(first):
    stored = first(SMALL)
    assert Finding.from_json(stored).suspects[0].cause == "other-process"
    with pytest.raises(ValueError, match="suspects"):
        Finding.from_json({**stored, "suspects": [7]})


def test_the_step_is_that_of_the_failure_in_a_long_log(tmp_path, capsys):
    filler = "." * (9 * MIB) + "\n"
    (tmp_path / "job.log").write_text(
        filler + ppdet_steps(900) + trace(*TRAIN) + LARGE + ppdet_steps(60) + filler, "utf-8"
    )
    main(["explain", str(tmp_path / "job.log")])
    assert "Last step   880\n" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_path_that_comes_after_megabytes_of_ascii_is_read(tmp_path, encoding):
    typed = "$ python tools/train.py -c 配置文件/我们的发票数据.yml\n正在加载模型和训练数据\n"
    log = "." * (2 * MIB) + "\n" + typed + BY_CAUSE["mask-paste"]
    (tmp_path / "job.log").write_bytes(log.encode(encoding))
    assert "配置文件/我们的发票数据.yml" in as_json("explain", tmp_path / "job.log")["findings"][0]["fix"]


def test_a_path_in_a_guessed_encoding_comes_with_a_warning(tmp_path, capsys):
    def warns(config, *flags):
        log = f"é\n$ python tools/train.py -c {config}\n" + trace(*EVAL, "post_process.py paste_mask") + LARGE
        (tmp_path / "job.log").write_bytes(log.encode("cp1252"))
        assert main(["explain", str(tmp_path / "job.log"), *flags]) == 1
        return "--encoding" in capsys.readouterr().err

    assert (warns("été.yml"), warns("été.yml", "--encoding", "cp1252"), warns("a.yml")) == (True, False, False)


def test_utf16_that_is_named_without_its_byte_order_is_refused(tmp_path, capsys):
    (tmp_path / "job.log").write_bytes(LARGE.encode("utf-16-le"))
    assert main(["explain", str(tmp_path / "job.log"), "--encoding", "utf-16"]) == 2
    assert "job.log: UTF-16" in capsys.readouterr().err


CPU_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""


@pytest.mark.parametrize(
    ("word", "size"), [("python a.py ", 10), ("python " * 500 + "\\\n", 2)], ids=["one", "continued"]
)
def test_a_repetitive_line_takes_seconds(tmp_path, word, size):
    """Each takes about 3 s of CPU time. With a pattern that searches on from every repeat, it takes minutes."""
    (tmp_path / "job.log").write_text(word * (size * MIB // len(word)) + " Killed")
    code = "from paddle_memsafe.cli import main\nsys.exit(main(['explain', 'job.log']))"
    run = python("-c", CPU_LIMIT + code, cwd=tmp_path)
    assert (run.status, "process-killed" in run.out) == (1, True)


def test_the_program_is_found_after_a_repeated_name():
    code = """
from paddle_memsafe.diagnose.programs import program_in
print(program_in("PaddleSeg" * 50_000, "infer_kie" * 50_000, "tools/infer_kie_token_ser.py").name)
"""
    assert python("-c", CPU_LIMIT + code).out == "PaddleOCR\n"
