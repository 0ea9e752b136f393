"""PaddleOCR's deployed APIs, with released weights."""

import tracemalloc

import numpy as np
import psutil
import pytest
from PIL import Image, ImageDraw, ImageFont

import paddle_memsafe
from paddle_memsafe import BudgetError
from paddle_memsafe.probes.heap import trim_heap
from paddle_memsafe.probes.host import HostMemory
from paddle_memsafe.probes.readings import LimitKind, MemoryLimit
from paddle_memsafe.sizes import GIB, MIB
from tests.support import deployed, ocr_parts
from tests.support.ocr_project import sparse_text_page
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, lines, only
from tests.support.threads import in_threads
from tests.support.turns import is_shared_by_threads

pytestmark = pytest.mark.trainer
OPTIONS = {2: {"det_limit_side_len": 4000}, 3: {}}
NEEDS_PADDLE_3 = pytest.mark.skipif(ocr_parts.paddle.__version__[0] == "2", reason="PaddleX needs Paddle 3")


def run_script(folder, code, *settings, protected=True, **options):
    (folder / "s.py").write_text(f"import json, deployed, numpy as np\n{code}")
    launcher = [*CLI, "run", *(f"--set={setting}" for setting in settings)] if protected else []
    return python(*launcher, "s.py", cwd=folder, **{"cap": 3 * GIB, **options})


def texts(found):
    return sorted(text for text, _ in found)


@pytest.fixture(scope="module")
def ocr():
    return deployed.paddleocr_2(**OPTIONS[2])


@pytest.fixture(autouse=True)
def _records_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _malloc_left_as_it_is(monkeypatch):
    """The change cannot be undone, and would slow every later test in this process."""
    monkeypatch.setattr("paddle_memsafe.integrations.shared.deployed.predictors.map_large_blocks", lambda: None)


def read(ocr, image):
    return [(text, box) for box, (text, _) in ocr.ocr(image, cls=False)[0] or ()]


def test_a_page_that_fits_gives_the_identical_result_and_is_a_step(ocr, tmp_path):
    sparse_text_page((400, 600), lines=4).save("small.png")
    stock = ocr.ocr("small.png", cls=False)
    paddle_memsafe.enable(budget="1GiB")
    assert (
        ocr.ocr("small.png", cls=False) == stock == ocr.ocr(np.asarray(Image.open("small.png"))[..., ::-1], cls=False)
    )
    steps = lines(tmp_path / "memsafe", "step")
    assert [(step["samples"], step["shape"]) for step in steps] == [
        (["small.png"], [1, 3, 384, 608]),
        ([], [1, 3, 384, 608]),
    ]


@pytest.mark.slow
def test_four_threads_get_their_own_boxes(ocr, capsys):
    pages = [np.asarray(sparse_text_page(size, 3, seed)) for seed, size in enumerate([(300, 600)] * 3 + [(1100, 1300)])]
    stock = [read(ocr, page) for page in pages]
    paddle_memsafe.enable(budget="120MiB")
    found = in_threads(*(lambda page=page: [read(ocr, page) for _ in range(2)] for page in pages))
    assert found == [[expected] * 2 for expected in stock]
    assert (len(stock[3]), capsys.readouterr().err.count("so it ran in bands")) == (3, 2)


def test_what_bands_have_freed_is_given_back_before_post_processing(ocr, monkeypatch, capsys):
    """A container would count it, beside the maps that post-processing makes."""
    post_process, left_in_the_heap = ocr.text_detector.postprocess_op, []

    def measure_first(*args):
        before = psutil.Process().memory_info().rss
        trim_heap()
        left_in_the_heap.append(before - psutil.Process().memory_info().rss)
        return post_process(*args)

    monkeypatch.setattr(ocr.text_detector, "postprocess_op", measure_first)
    paddle_memsafe.enable(budget="100MiB")
    ocr.text_detector(np.full((800, 960, 3), 255, np.uint8))
    assert "does not fit in the budget, so it ran in bands" in capsys.readouterr().err
    assert left_in_the_heap[0] < 4 * MIB


def test_tiles_only_when_they_are_asked_for(ocr, capsys):
    page = np.asarray(sparse_text_page((1100, 1300), 3, seed=3))
    stock = read(ocr, page)
    paddle_memsafe.enable(budget="60MiB")
    with pytest.raises(BudgetError, match=r"at least [\d.]+ MiB in bands"):
        read(ocr, page)
    paddle_memsafe.enable(budget="120MiB", oversize="tile")
    tiled = read(ocr, page)
    assert texts(tiled) == texts(stock) != []
    np.testing.assert_allclose([box for _, box in tiled], [box for _, box in stock], atol=4)
    assert capsys.readouterr().err.count("so it was tiled") == 1
    assert (paddle_memsafe.last_call().exact, paddle_memsafe.last_call().adjustments) == (False, ("tiled",))


def test_a_refusal_names_the_file_and_the_predictor_works_afterwards(ocr, tmp_path):
    sparse_text_page((1100, 1300), lines=3).save("large.png")
    paddle_memsafe.enable(budget="120MiB", oversize="error")
    with pytest.raises(BudgetError, match=r"large\.png"):
        ocr.ocr("large.png")
    finding = only(as_json("report", tmp_path), "oom")
    # Python's prompt has no command to repeat, and nor has a worker of pytest's.
    fixes = ("run --set oversize=auto ", 'enable(oversize="auto")')
    assert (finding["sample"], any(fix in finding["fix"] for fix in fixes)) == ("large.png", True)
    assert len(read(ocr, np.asarray(sparse_text_page((300, 600), 3)))) == 3


def text_line(width, height=24):
    line = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(line).text((2, 0), "memory total " * (width // 150), "black", ImageFont.load_default(height - 4))
    return np.asarray(line)


@pytest.mark.parametrize(("budget", "lines_at_once"), [("auto", 5), ("100MiB", 1)])
def test_the_neighbours_of_a_long_line_read_as_in_stock(ocr, monkeypatch, budget, lines_at_once):
    from paddle_memsafe.integrations.ppocr import deployment

    batch, shapes, run_model = [text_line(width) for width in (1700, 160, 170, 170, 190)], [], deployment._run_model
    monkeypatch.setattr(ocr.text_recognizer, "return_word_box", True)
    stock = ocr.text_recognizer(batch)[0]
    monkeypatch.setattr(deployment, "_run_model", lambda model, x: shapes.append(x.shape) or run_model(model, x))
    paddle_memsafe.enable(budget=budget)
    found = ocr.text_recognizer(batch)[0]
    assert [(text, words) for text, _, words in found] == [(text, words) for text, _, words in stock]
    tolerance = 0 if budget == "auto" else 1e-5
    np.testing.assert_allclose([line[1] for line in found], [line[1] for line in stock], rtol=tolerance)
    assert shapes[-1] == (lines_at_once, 3, 48, 3400)


def test_threads_take_turns_on_a_recogniser_that_has_no_guard(ocr, monkeypatch):
    recogniser, line = ocr.text_recognizer, text_line(160)
    monkeypatch.setattr(recogniser, "rec_algorithm", "Rosetta")
    assert is_shared_by_threads(recogniser, lambda: recogniser([line]))
    paddle_memsafe.enable()
    assert not is_shared_by_threads(recogniser, lambda: recogniser([line]))


def test_a_line_that_cannot_fit_alone(ocr, capsys):
    paddle_memsafe.enable(budget="60MiB")
    with pytest.raises(BudgetError, match=r"6,000 px wide.*oversize=cap"):
        ocr.text_recognizer([text_line(3000), text_line(160)])
    paddle_memsafe.enable(oversize="cap")
    assert len(ocr.text_recognizer([text_line(3000), text_line(160)])[0]) == 2
    assert "a text line that is 6,000 px wide" in capsys.readouterr().err
    paddle_memsafe.enable(oversize="error")
    with pytest.raises(BudgetError, match="6,000 px wide") as caught:
        ocr.text_recognizer([text_line(3000)])
    assert caught.value.needed > caught.value.budget == 60 * MIB


def test_a_live_recogniser_as_in_infer_rec(tmp_path, capsys):
    import tools.program as program
    from ppocr.modeling import architectures

    config = {"Global": {}, "Architecture": {"model_type": "rec", "Backbone": {"name": "InkDetector"}}}
    paddle_memsafe.enable(budget="60MiB")
    program.merge_config(config, {})
    model = architectures.build_model(config["Architecture"])
    model.eval()
    with ocr_parts.paddle.no_grad():
        widths = [model(ocr_parts.paddle.ones([1, 3, 48, width]))["maps"].shape[3] for width in (1000, 9000)]
    assert widths[0] == 1000 < widths[1] < 3000
    assert "9,000 px wide" in capsys.readouterr().err


def test_a_thin_strip_is_limited_before_the_resize(capsys):
    ocr = deployed.paddleocr_2(det_limit_type="min", det_limit_side_len=736)
    strip = np.full((20, 4000, 3), 255, np.uint8)
    with pytest.raises(MemoryError):
        ocr.text_detector(strip)
    paddle_memsafe.enable(budget="400MiB")
    with pytest.raises(BudgetError, match=r"would be resized to 147200x736. Preparing that would take 3.83 GiB.*=cap"):
        ocr.text_detector(strip)
    paddle_memsafe.enable(budget="400MiB", oversize="cap")
    assert len(ocr.text_detector(strip)[0]) == 0
    assert "would be resized to 147200x736" in capsys.readouterr().err


@pytest.mark.parametrize("budget", ["auto", "2.9GiB"])
def test_a_strip_that_stock_can_read_is_not_limited(monkeypatch, budget):
    """It is enlarged to 8.1 megapixels, which the mobile detector takes and the server's would not."""
    from paddle_memsafe.integrations.ppocr import deployment

    class Reached(Exception):
        pass

    def stop_at_the_page(model, x, run_model=deployment._run_model):
        if x.shape[2] != x.shape[3]:
            raise Reached(x.shape)
        return run_model(model, x)

    ocr = deployed.paddleocr_2(det_limit_type="min", det_limit_side_len=736)
    monkeypatch.setattr(deployment, "_run_model", stop_at_the_page)
    paddle_memsafe.enable(budget=budget)
    with pytest.raises(Reached) as caught:
        ocr.text_detector(text_line(1680, 112))
    assert caught.value.args == ((1, 3, 736, 11040),)


def test_a_page_is_prepared_in_a_container_that_has_too_little_for_a_loader(ocr, monkeypatch):
    """A training loader takes 64 bytes a pixel."""

    class Reached(Exception):
        pass

    def stop_at_the_network(predictor, run_model, x, is_stitchable):
        raise Reached(x.shape, tracemalloc.get_traced_memory()[1])

    page, free = np.zeros((2304, 1792, 3), np.uint8), 44 * 2304 * 1792
    monkeypatch.setattr(HostMemory, "limit", lambda self: MemoryLimit(GIB, free, LimitKind.CONTAINER))
    monkeypatch.setattr("paddle_memsafe.integrations.ppocr.deployment.detect", stop_at_the_network)
    paddle_memsafe.enable()
    tracemalloc.start()
    try:
        with pytest.raises(Reached) as caught:
            ocr.text_detector(page)
    finally:
        tracemalloc.stop()
    shape, peak = caught.value.args
    assert shape == (1, 3, 2304, 1792) and peak <= 0.9 * free


@pytest.mark.parametrize("back_end", ["ONNX Runtime", "TensorRT"])
def test_another_back_end_runs_as_stock_with_one_warning(ocr, monkeypatch, capsys, back_end):
    class Session:
        name = "x"

        def run(self, outputs, inputs):
            return [np.zeros((1, 1, *inputs["x"].shape[2:]), np.float32)]

    detector = ocr.text_detector
    if back_end == "TensorRT":
        monkeypatch.setattr(type(detector.config), "tensorrt_engine_enabled", lambda config: True)
    else:
        for name, value in {
            "use_onnx": True,
            "predictor": Session(),
            "input_tensor": Session(),
            "config": None,
        }.items():
            monkeypatch.setattr(detector, name, value)
    paddle_memsafe.enable(budget="1MiB")
    for _ in range(2):
        assert len(detector(np.full((300, 400, 3), 255, np.uint8))[0]) == 0
    said = capsys.readouterr().err
    assert (said.count("unprotected"), back_end in said) == (1, True)


@pytest.mark.parametrize(
    ("api", "size", "mebibytes"), [(2, (2400, 3200), 1060), pytest.param(3, (1600, 2080), 550, marks=NEEDS_PADDLE_3)]
)
@pytest.mark.slow
def test_running_out_all_the_same(tmp_path, api, size, mebibytes):
    """Stock fails first, in the same process. The budget is too hopeful, so the guard runs out too, and tries again.

    No try may only just fit under the cap: oneDNN crashes if one of its own small allocations fails.
    """
    sparse_text_page(size, lines=5).save(tmp_path / "page.png")
    code = f"""
import paddle_memsafe, psutil, resource
read = deployed.reader({api}, **{OPTIONS[api]})
resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + {mebibytes} * 2**20] * 2)
try:
    read("page.png")
except (MemoryError, RuntimeError):
    paddle_memsafe.enable(budget="64GiB")
print("RESULT", json.dumps(len(read("page.png"))))"""
    run = run_script(tmp_path, code, protected=False)
    assert run.result == 5
    assert [
        "ran out of memory" in run.err,
        f"page.png ({size[1]}x{size[0]} at the network) does not fit" in run.err,
    ] == [
        True,
        True,
    ]


@pytest.mark.parametrize("api", [2, pytest.param(3, marks=NEEDS_PADDLE_3)])
@pytest.mark.slow
def test_under_a_cap_that_stops_stock_a_page_reads_as_without_it(tmp_path, api):
    sparse_text_page((1600, 2080), lines=12).save(tmp_path / "page.png")
    code = f"""
import paddle_memsafe, psutil, resource
read = deployed.reader({api}, **{OPTIONS[api]})
uncapped = deployed.in_a_fork(lambda: read("page.png"))
resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + 480 * 2**20] * 2)
stock = deployed.in_a_fork(lambda: read("page.png"))
paddle_memsafe.enable()
print("RESULT", json.dumps([uncapped, stock, read("page.png")]))"""
    run = run_script(tmp_path, code, protected=False)
    uncapped, stock, ours = run.result
    assert (len(uncapped), stock, ours) == (12, None, uncapped)
    assert "so it ran in bands" in run.err


@NEEDS_PADDLE_3
@pytest.mark.slow
def test_paddlex_from_threads_and_with_long_lines(tmp_path):
    Image.fromarray(text_line(160)).save(tmp_path / "short.png")
    Image.fromarray(text_line(1500)).save(tmp_path / "long.png")
    code = """
import paddle_memsafe
from tests.support.turns import is_shared_by_threads
pipeline = deployed.paddlex_pipeline(orientation=True)
model = pipeline.textline_orientation_model
def outcome():
    is_shared = is_shared_by_threads(model.runner.infer, lambda: list(model("short.png")))
    return is_shared, [line["rec_text"] for line in pipeline.text_rec_model(["short.png", "long.png"])]
stock = outcome()
paddle_memsafe.enable()
ours = outcome()
paddle_memsafe.enable(budget="20MiB", oversize="cap")
print("RESULT", json.dumps([stock, ours, outcome()]))"""
    run = run_script(tmp_path, code, protected=False)
    stock, ours, squeezed = run.result
    assert (stock[0], ours) == (True, [False, stock[1]])
    assert (squeezed[1][0].replace(" ", ""), run.err.count("was squeezed")) == ("memorytotal", 1)


@NEEDS_PADDLE_3
def test_paddlex_under_run(tmp_path):
    sparse_text_page((300, 600), lines=3).save(tmp_path / "small.png")
    code = """
import paddle_memsafe
read = deployed.reader(3)
results = [read("small.png")]
paddle_memsafe.enable(budget="12MiB", oversize="cap")
lines = read("small.png")
paddle_memsafe.disable()
print("RESULT", json.dumps([results[0] == read("small.png"), len(results[0]), len(lines)]))"""
    run = run_script(tmp_path, code)
    assert run.result == [True, 3, 3]
    assert [step["samples"] for step in lines(tmp_path / "memsafe", "step")] == [["small.png"]] * 2
    assert ("so it was capped" in run.err, codes(as_json("report", tmp_path))) == (True, [])


@pytest.mark.skipif(ocr_parts.paddle.__version__[0] == "2", reason="a stock pass crashes Paddle 2.6 on some CPUs")
def test_a_script_in_tools_infer(tmp_path):
    (tmp_path / "pages").mkdir()
    sparse_text_page((900, 900), lines=3).save(tmp_path / "pages/a.png")
    script, model = ocr_parts.WHEEL / "tools/infer/predict_det.py", deployed.model_folder("det")
    words = [script, "--image_dir=pages", f"--det_model_dir={model}", "--use_gpu=false"]
    run = python(*CLI, "run", "--set", "budget=120MiB", *words, cwd=tmp_path, cap=3 * GIB)
    assert (run.status, "pages/a.png (896x896 at the network) does not fit" in run.err) == (0, True), run.err
    assert "unprotected" not in run.err
