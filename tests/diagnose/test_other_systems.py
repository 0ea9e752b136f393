"""Logs and records of Windows and of containers, read on any system."""

import json
import re
from dataclasses import replace

import psutil
import pytest

from paddle_memsafe.diagnose import log_origin
from paddle_memsafe.records.lines import Header, Step, Tick
from paddle_memsafe.records.writer import RecordWriter
from paddle_memsafe.shell import Shell
from paddle_memsafe.sizes import GIB
from paddle_memsafe.terms import Container, Series
from tests.support.reports import as_json

LINUX_TOOLS = re.compile(r"dmesg|free -h|\btop\b|iconv|\bmv\b|kubectl|/dev/shm")
STEPS = "ppdet.engine INFO: Epoch: [0] [  5/100] learning_rate: 0.001\n"
SHORTAGE = (
    'Traceback (most recent call last):\n  File "{}", line 9, in train\n'
    "MemoryError: Fail to alloc memory of 900000000 size\n"
)
ON_WINDOWS = SHORTAGE.format(r"D:\det\ppdet\engine\trainer.py")
TYPED = r'python tools\train.py -c "我的 配置\a.yml" -o "a=[1,2]"'
REPEATED = 'paddle-memsafe run tools/train.py -c "我的 配置/a.yml" -o "a=[1,2]" TrainReader.batch_size=N'


@pytest.fixture
def page(tmp_path):
    def run(command, content):
        if command == "explain":
            (tmp_path / "train.log").write_text(content, encoding="utf-8")
            content = tmp_path / "train.log"
        return as_json(command, content)

    return run


def write_record(folder, sizes, **where):
    """That of a process which has gone, and left no last line."""
    header = Header.of(psutil.Process(), "PaddleDetection", 1e9, [r"tools\train.py", "-c", r"我的 配置\a.yml"])
    writer = RecordWriter.create(str(folder), replace(header, **{"host": "job-7", "container": None, **where}))
    writer.add_step(Step("train", 50, 1, [2, 3, 64, 64], ["a.jpg"]), {Series.RSS: 3 * GIB}, {})
    writer.add(Tick(sizes, []), at=1e9 + 1)
    writer.close()
    record = writer.path.read_text()
    writer.path.write_text(re.sub(r'"t":[0-9.]+', '"t":1', record))
    return writer.path


def committed(gibibytes):
    full_ram = {Series.HOST_USED: 8 * GIB, Series.HOST_LIMIT: 8 * GIB}
    return {**full_ram, Series.COMMIT_USED: gibibytes * GIB, Series.COMMIT_LIMIT: 20 * GIB}


@pytest.mark.parametrize(
    ("prompt", "variables"),
    [
        (r"(base) D:\det>", ""),
        (r"D:\det>set CUDA_VISIBLE_DEVICES=1 && ", 'set "CUDA_VISIBLE_DEVICES=1" && '),
        (r"PS D:\det> $env:CUDA_VISIBLE_DEVICES='0,1'; ", '$env:CUDA_VISIBLE_DEVICES="0,1"; '),
    ],
)
def test_a_windows_log_gets_fixes_for_its_own_shell(page, prompt, variables):
    (finding,) = page("explain", f"{prompt}{TYPED}\n{STEPS}{ON_WINDOWS}")["findings"]
    assert f": {variables}{REPEATED}\n" in finding["fix"]


def test_each_log_names_the_tools_of_its_system(page, monkeypatch):
    late = STEPS.replace("[0]", "[9]")
    text = json.dumps(page("explain", late + ON_WINDOWS))
    assert "Task Manager" in text and not LINUX_TOOLS.search(text)
    monkeypatch.setattr(log_origin, "own_shell", lambda: Shell.POWERSHELL)
    on_linux = "no such file: C:\\labels\\a.jpg -> skipped\n" + late + SHORTAGE.format("/det/ppdet/engine/trainer.py")
    text = json.dumps(page("explain", on_linux))
    assert "free -h" in text and "Task Manager" not in text


@pytest.mark.parametrize(
    "ending",
    [
        "Process finished with exit code -1073741819 (0xC0000005)",
        "进程已结束，退出代码为 -1073741819",
        "returned non-zero exit status 3221225477.",
        "Exception code: 0xc0000005",
        "exit code: STATUS_ACCESS_VIOLATION",
        "Windows fatal exception: access violation",
    ],
)
def test_a_crash_code_is_found_and_memory_is_not_blamed(page, ending):
    found = page("explain", f"{STEPS}{ending}\n")
    (finding,) = found["findings"]
    assert (finding["crash_code"], finding["points_to_memory"]) == ("0xC0000005", False)
    assert "Nothing shows that memory" in found["verdict"] and not LINUX_TOOLS.search(json.dumps(found))


@pytest.mark.parametrize(
    "text",
    [
        f"Windows fatal exception: access violation\n{STEPS}",
        f"{STEPS}read 3221225477 bytes of img/c0000005.jpg, id 13221225477\n",
        f'{STEPS}"OOMKilled": false,\n',
        f"{STEPS}{{'OOMKilled': False}}\nOOMKilled=false\n",
        f"{STEPS}$ docker inspect -f '{{{{.State.OOMKilled}}}}' job\nfalse\n",
        f"{STEPS}$ cat memory.oom_control\noom_kill_disable 0\nunder_oom 0\noom_kill 0\n",
        f"$ docker run --oom-kill-disable image\n{STEPS}",
    ],
)
def test_what_only_looks_like_a_death(page, text):
    assert page("explain", text)["findings"] == []


@pytest.mark.parametrize(
    ("code", "gibibytes", "is_memory"),
    [("0xC0000005", 19, True), ("0xC0000005", 9, False), ("0xC00000FD", 19, False), ("0xC000012D", 9, True)],
)
def test_a_crash_is_judged_by_the_sizes_in_the_logs_record(page, tmp_path, code, gibibytes, is_memory):
    name = write_record(tmp_path / "memsafe", committed(gibibytes), shell=Shell.CMD).name
    (finding,) = page("explain", f"[memsafe] recording to D:\\out\\{name}\n{STEPS}exit code {code}\n")["findings"]
    assert (finding["points_to_memory"], "suspects" in finding) == (is_memory, is_memory)
    assert "train step 50" in finding["message"] and "of its limit of 20.0 GiB" in finding["message"]
    # The words of `run` alone give the same verdict.
    (again,) = page("explain", f"[memsafe] error: process-crashed: {finding['message']}\n")["findings"]
    assert (again["points_to_memory"], again["bytes"]) == (is_memory, 3 * GIB)


def test_a_log_without_its_command_takes_that_of_its_record(page, tmp_path):
    path = write_record(tmp_path, committed(4), shell=Shell.CMD)
    log = f"[memsafe] recording to {path}\n{STEPS}MemoryError\n"
    text = json.dumps(page("explain", log)["findings"][0], ensure_ascii=False)
    assert "我的 配置" in text and "CONFIG" not in text


def test_a_windows_record_gets_windows_fixes(page, tmp_path):
    (finding,) = page("report", write_record(tmp_path, committed(19), shell=Shell.CMD))["findings"]
    assert finding["suspects"][0]["check"] == r'paddle-memsafe scan -c "我的 配置\a.yml"'
    assert "paging file" in finding["fix"] and not LINUX_TOOLS.search(json.dumps(finding))


@pytest.mark.parametrize("used", [95, 40])
@pytest.mark.parametrize(
    ("container", "check"),
    [(Container.KUBERNETES, "kubectl describe pod job-7"), (Container.DOCKER, "docker inspect job-7")],
)
def test_a_kill_that_takes_the_supervisor_too(page, tmp_path, container, check, used):
    sizes = {Series.HOST_USED: used * GIB, Series.HOST_LIMIT: 100 * GIB}
    path = write_record(tmp_path, sizes, container=container, supervised=True)
    for found in page("report", path), page("explain", f"[memsafe] recording to {path}\n{STEPS}"):
        (finding,) = found["findings"]
        assert finding["points_to_memory"] == ("most likely it ran out" in finding["message"]) == (used == 95)
        assert finding["fix"].splitlines()[0].endswith(check) and "whole container" in finding["message"]
        assert "dmesg" not in finding["fix"] and "paddle-memsafe run" not in finding["fix"]


def test_the_word_of_kubernetes_outweighs_low_sizes(page, tmp_path):
    sizes = {Series.HOST_USED: GIB, Series.HOST_LIMIT: 100 * GIB}
    path = write_record(tmp_path, sizes, container=Container.KUBERNETES, supervised=True)
    log = f"[memsafe] recording to {path}\n{STEPS}  Reason:       OOMKilled\n  Exit Code:    137\n"
    (finding,) = page("explain", log)["findings"]
    assert "for lack of host memory" in finding["message"] and "last held 3.00 GiB" in finding["message"]


@pytest.mark.parametrize(
    ("status", "codes"), [("error(100100), cnrtErrorNoMem: no memory", ["oom"]), ("error(100060), cnrtErrorQueue", [])]
)
def test_the_error_of_an_mlu(tmp_path, status, codes):
    (tmp_path / "train.log").write_text(f"OSError: (External) MLU CNRT {status} (at runtime.cc:42)\n")
    assert [finding["code"] for finding in as_json("explain", tmp_path / "train.log")["findings"]] == codes
