"""Several cards, and cards that are not GPUs. Each test is one process, since Paddle finds its cards as it loads."""

import pytest

from paddle_memsafe.sizes import MIB
from tests.support.process import python
from tests.support.reports import as_json, lines, only

pytestmark = [pytest.mark.card, pytest.mark.trainer]
PLUG_IN = {"SIMCARD_AS_IS": "1", "SIMCARD_NAME": "mlu"}
PRELUDE = """
import json, time, numpy as np, paddle, paddle_memsafe
from tests.support.simcard.driver import frees, occupy, touched
MIB = 1 << 20
def tensor(mebibytes): return paddle.ones([mebibytes * MIB // 4])
def reserved(card): return paddle.base.core.device_memory_stat_current_value("Reserved", card) // MIB
def result(**values): print("RESULT", json.dumps(values))
"""


def on_cards(folder, code, *mebibytes, env=None):
    (folder / "s.py").write_text(PRELUDE + code)
    return python("s.py", cwd=folder, card=[size * MIB for size in mebibytes], env=env)


def devices_in(folder):
    return sorted({device for tick in lines(folder / "memsafe", "tick") for device in tick.get("each_card", ())})


PROTECTED_LAYER = """
paddle.set_device(paddle.get_device().replace(":0", ":1"))
nn = paddle.nn
net = nn.Sequential(nn.Conv2D(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2D(32, 1, 1))
net.eval()
x = paddle.to_tensor(np.random.default_rng(0).random((1, 3, 640, 640), "float32"))
occupy(1, 250 * MIB)
with paddle.no_grad(), paddle_memsafe.watch(log_dir="memsafe") as run:
    try:
        net(x)
    except MemoryError as error:
        message = str(error)
    run.step("predict")
    banded = paddle_memsafe.protect(net)(x).numpy()
    time.sleep(0.4)
    occupy(1, -250 * MIB)
    error = float(abs(banded - net.forward(x).numpy()).max())
cards = touched()
paddle.device.cuda.empty_cache()
result(message=message, error=error, touched=cards, touched_by_stock=touched())
"""


@pytest.mark.parametrize(("env", "device"), [({}, "gpu:1"), (PLUG_IN, "mlu:1")], ids=["GPU", "plug-in"])
def test_a_protected_layer_is_budgeted_by_its_own_card_and_touches_no_other(tmp_path, env, device):
    run = on_cards(tmp_path, PROTECTED_LAYER, 1000, 330, 1000, env=env)
    found = run.result
    assert "ran in bands" in run.err
    assert found["error"] < 1e-5
    assert (found["touched"], devices_in(tmp_path)) == ([1], [device])
    assert env or found["touched_by_stock"] == [0, 1, 2]
    (tmp_path / "log").write_text(f"MemoryError: {found['message']}")
    finding = only(as_json("explain", tmp_path / "log"), "oom")
    assert (finding["device"], finding["bytes"]) == ("gpu", 50 * MIB)


WELL_WITHIN_THE_CARD = """
net = paddle.nn.Conv2D(3, 4, 3, padding=1)
net.eval()
with paddle.no_grad(), paddle_memsafe.watch(log_dir="memsafe") as run:
    run.step("predict")
    shape = paddle_memsafe.protect(net)(paddle.ones([1, 3, 1100, 1100])).shape
    time.sleep(0.4)
result(shape=list(shape))
"""


def test_a_plug_in_that_exits_at_a_refused_request_is_not_sent_one(tmp_path):
    run = on_cards(tmp_path, WELL_WITHIN_THE_CARD, 300, env={**PLUG_IN, "SIMCARD_LIKE_ASCEND": "1"})
    assert run.result == {"shape": [1, 4, 1100, 1100]}
    assert run.err.count("mlu:0 does not tell its size") == 1


LEAK = """
with paddle_memsafe.watch(log_dir="memsafe") as run:
    paddle.set_device(paddle.get_device().replace(":0", ":1"))
    kept = []
    while True:
        run.step()
        kept.append(tensor(1))
"""


@pytest.mark.parametrize("env", [{}, PLUG_IN], ids=["GPU", "plug-in"])
def test_a_leak_is_found_on_a_card_that_was_chosen_after_watching_began(tmp_path, env):
    on_cards(tmp_path, LEAK, 1000, 300, env=env)
    report = as_json("report", tmp_path)
    leak, failure = only(report, "leak"), only(report, "oom")
    assert (leak["place"], leak["bytes_per_step"], leak["holder"]) == ("GPU", MIB, "kept[...]")
    assert 0 < leak["steps_left"] < 300
    assert (failure["device"], failure["cause"]) == ("gpu", "leak")


SERVICE = """
import deployed
from tests.support.ocr_project import sparse_text_page
paddle_memsafe.enable()
ocr = deployed.paddleocr_2(**OPTIONS)
page = np.asarray(sparse_text_page((300, 600), 3))
read = lambda: [text for _, (text, _) in ocr.ocr(page, cls=False)[0]]
whole = read()

def fail():
    raise OSError("CUDA error(2), out of memory")

paddle.device.cuda.empty_cache = fail
paddle_memsafe.enable(budget="200MiB")
from paddle_memsafe.integrations.ppocr import deployment
run_model = deployment._run_model

def with_activations(model, x):  # Paddle Inference keeps the real ones on the host
    tensor_on_card = paddle.base.core.DenseTensor()
    tensor_on_card._set_dims([x[:, 0].size * 300])
    tensor_on_card._alloc_float(paddle.CustomPlace(*PLACE))
    return run_model(model, x)

deployment._run_model = with_activations
adjusted = read()
time.sleep(0.4)
result(whole=whole, adjusted=adjusted, touched=touched())
"""


@pytest.mark.parametrize(
    ("env", "options", "place", "device"),
    [({}, {"use_gpu": True, "gpu_id": 1}, ("simcard", 1), "gpu:1"), (PLUG_IN, {"use_mlu": True}, ("mlu", 0), "mlu:0")],
    ids=["GPU", "plug-in"],
)
def test_paddleocr_stays_on_its_own_card(tmp_path, env, options, place, device):
    run = on_cards(tmp_path, f"OPTIONS, PLACE = {options}, {place}{SERVICE}", 400, 500, env=env)
    found = run.result
    assert found["adjusted"] == found["whole"] != []
    assert "so it ran in bands" in run.err
    assert (found["touched"], devices_in(tmp_path)) == ([place[1]], [device])
    if not env:
        assert run.err.count("could not free its cache on gpu:1") == 1
        assert as_json("report", tmp_path)["ranks"][0]["peaks"]["card_limit"] == 500 * MIB


# On the simulated card, Paddle Inference keeps its activations on the host. So here a model is a function.
TWO_MODELS = """
from paddle_memsafe.integrations.shared.deployed.detection import detect
from paddle_memsafe.integrations.shared.deployed.predictors import predictor_for
from paddle_memsafe.runtime.service import service
paddle_memsafe.enable()

def hold(card, mebibytes):
    held = paddle.base.core.DenseTensor()
    held._set_dims([mebibytes * MIB // 4])
    held._alloc_float(paddle.CustomPlace("simcard", card))
    return held

class Model:
    def __init__(self, card, weights):
        self.card, self.weights = card, hold(card, weights)
        self.predictor = predictor_for(self, f"gpu:{card}", lambda: None)
    def clear_intermediate_tensor(self): pass
    def read(self, mebibytes, meanwhile=lambda: None, side=1100):
        def run(x):
            if x.shape[2] == side:
                activations = hold(self.card, mebibytes)
                meanwhile()
            return [x]
        with service().call():
            detect(self.predictor, run, np.zeros((1, 1, side, side), "float32"), True)
"""
POOL = """
import threading
small, large = Model(1, 10), Model(2, 20)
both = threading.Barrier(2, timeout=20)
threads = [threading.Thread(target=model.read, args=(50, both.wait)) for model in (small, large)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
small.read(200)
after_a_large_page, before = [reserved(1), reserved(2)], frees()
for _ in range(20):
    small.read(200)
frees_while_busy = frees() - before
clock = time.monotonic
time.monotonic = lambda: clock() + 60
small.read(1)
time.sleep(0.4)
result(
    ran_together=not both.broken, after_a_large_page=after_a_large_page, frees_while_busy=frees_while_busy,
    later=reserved(1), touched=touched(),
)
"""


def test_two_cards_have_a_gate_and_a_pool_each(tmp_path):
    found = on_cards(tmp_path, TWO_MODELS + POOL, 500, 600, 700).result
    assert found.pop("after_a_large_page") == pytest.approx([10, 70], abs=1)
    assert found.pop("later") == pytest.approx(10, abs=1)
    assert found == {"ran_together": True, "frees_while_busy": 0, "touched": [1, 2]}
    cards = [tick["each_card"] for tick in lines(tmp_path / "memsafe", "tick") if "each_card" in tick][-1]
    assert {name: sizes["card_limit"] // MIB for name, sizes in cards.items()} == {"gpu:1": 600, "gpu:2": 700}
    assert lines(tmp_path / "memsafe", "step")[-1]["gpu"] == 30 * MIB


BLAME = """
idle, busy = Model(0, 10), Model(1, WEIGHTS)
occupy(1, OTHERS * MIB)
idle.read(1)
with service().call():
    service().begin_step([1, 3, 64, 64])
    # CUDA's wording, which also says how much of the card is in use.
    raise MemoryError(
        "Out of memory error on GPU 1. Cannot allocate 1.000000GB memory on GPU 1, "
        f"{WEIGHTS + OTHERS}.000000MB memory has been allocated and available memory is only 96.000000MB."
    )
"""


@pytest.mark.parametrize(("weights", "others"), [(3900, 100), (100, 3900)], ids=["its own", "another's"])
def test_only_the_memory_of_others_is_blamed_on_them(tmp_path, weights, others):
    on_cards(tmp_path, f"WEIGHTS, OTHERS = {weights}, {others}{TWO_MODELS}{BLAME}", 4096, 4096)
    is_blamed = only(as_json("report", tmp_path), "oom")["cause"] == "other-process"
    assert is_blamed == (others > weights)
