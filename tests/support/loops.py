"""Healthy and leaking loops. `python loops.py [NAME]...` runs each in a fork of its own, and prints what was found.

With `--fresh` each runs in a new Python instead, which has just imported Paddle. That is not the same: a fork starts
without the 170 MiB of Paddle's libraries that its parent has resident. `LOOP_SEEDS` lists the seeds, as in `0,1,2`.

A loop is a generator, which yields the arguments of each `step`. It is given a random generator, and `block`, which makes
an array or a Paddle tensor of about so many MiB.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
import types
from collections import OrderedDict, deque

import lmdb
import numpy as np
import paddle

import paddle_memsafe

MIB = 1 << 20
HEALTHY, LEAKING = {}, {}
"""By name: the loop, and for a leak a part of its holder's path. That is None if Python does not hold it."""


def healthy(loop):
    HEALTHY[loop.__name__] = loop, None
    return loop


def leaking(holder):
    def register(loop):
        LEAKING[loop.__name__] = loop, holder
        return loop

    return register


def steps(count, phase="train", epoch=None):
    return ({"phase": phase, "epoch": epoch} for _ in range(count))


def mapped_file(rows):
    np.ones((rows, MIB // 4), np.uint8).tofile("rows.bin")
    return np.memmap("rows.bin", np.uint8, "r", shape=(rows, MIB // 4))


class Records(paddle.io.Dataset):
    def __init__(self, count):
        self.count, self.database = count, None
        with lmdb.open("db", map_size=1 << 30, sync=False) as database, database.begin(write=True) as writing:
            for index in range(count):
                writing.put(b"%d" % index, bytes(MIB // 2))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.database = self.database or lmdb.open("db", readonly=True, lock=False)
        with self.database.begin() as reading:
            return np.float32([len(reading.get(b"%d" % index))])


@healthy
def a_memmap(rng, block):
    rows = mapped_file(400)
    for index, step in zip(rng.permutation(400), steps(400)):
        yield step
        rows[index].sum()


@healthy
def an_lmdb(rng, block):
    for _ in paddle.io.DataLoader(Records(300)):
        yield {}


@healthy
def an_lmdb_in_a_worker(rng, block):
    import time

    for _ in paddle.io.DataLoader(Records(300), num_workers=1):
        yield {}
        time.sleep(0.02)  # workers are read a few times a second


@healthy
def batches_that_wait_for_the_collector(rng, block):
    import gc

    gc.set_threshold(100_000)
    for step in steps(600):
        yield step
        batch = types.SimpleNamespace(images=block(1))
        batch.itself = batch


def kept_for_an_epoch(block, length, numbered):
    for epoch in range(3):
        predictions = []
        for step in steps(length, epoch=epoch if numbered else None):
            yield step
            predictions.append(block(0.5))


@healthy
def predictions_cleared_by_each_epoch(rng, block):
    yield from kept_for_an_epoch(block, int(rng.integers(200, 500)), True)


@healthy
def predictions_cleared_with_no_epoch_numbers(rng, block):
    yield from kept_for_an_epoch(block, int(rng.integers(200, 500)), False)


@healthy
def predictions_with_graphs_cleared_by_each_epoch(rng, block):
    layer = paddle.nn.Linear(1, 512)
    for epoch in range(2):
        predictions = []
        for step in steps(300, epoch=epoch):
            yield step
            predictions.append(layer(paddle.ones([256, 1])))
            predictions[-1].mean().backward()


@healthy
def a_phase_named_val(rng, block):
    for epoch in range(2):
        yield from steps(50, epoch=epoch)
        results = []
        for step in steps(300, "val"):
            yield step
            results.append(block(0.5))


@healthy
def the_outputs_of_predict(rng, block):
    outputs = []
    for step in steps(500, "predict"):
        yield step
        outputs.append(block(0.5))


@healthy
def a_deque_with_a_limit(rng, block):
    recent = deque(maxlen=300)
    for step in steps(int(rng.integers(250, 700))):
        yield step
        recent.append({"features": block(0.5)})


@healthy
def an_lru_cache_with_a_limit(rng, block):
    load = functools.lru_cache(maxsize=400)(lambda index: block(0.5))
    for index, step in enumerate(steps(int(rng.integers(250, 700)))):
        yield step
        load(index)


@healthy
def a_cache_of_the_whole_data_set(rng, block):
    cache = {}
    for epoch in range(3):
        for index, step in zip(rng.permutation(350), steps(350, epoch=epoch)):
            yield step
            cache.setdefault(index, block(0.5))


@healthy
def a_cache_that_evicts(rng, block):
    cache = OrderedDict()
    for index, step in enumerate(steps(700)):
        yield step
        cache[index] = block(0.5)
        cache.pop(index - 400, None)


@healthy
def a_cache_of_random_draws(rng, block):
    cache = {}
    for step in steps(1500):
        yield step
        cache.setdefault(int(rng.integers(400)), block(0.5))


@healthy
def a_buffer_that_is_written_gradually(rng, block):
    buffer = np.empty((300, MIB // 2), np.uint8)
    for index, step in enumerate(steps(800)):
        yield step
        buffer[index % 300] = 1


@healthy
def a_fast_warm_up(rng, block):
    kept = []
    for index, step in enumerate(steps(400)):
        yield step
        kept += [block(4)] if index < 90 else []


@healthy
def batches_of_random_sizes(rng, block):
    for step in steps(600):
        size = rng.uniform(0.1, 12)
        yield {**step, "shape": [int(size * 10)]}
        batch = block(size)  # noqa: F841


@healthy
def evaluations_that_keep_only_the_best(rng, block):
    for epoch in range(10):
        yield from steps(60, epoch=epoch)
        yield from steps(3, "eval")
        best = block(40)  # noqa: F841


def growing(add, count=400, **position):
    for step in steps(count, **position):
        yield step
        add()


@leaking("kept[...]")
def a_list(rng, block):
    kept = []
    yield from growing(lambda: kept.append(block(rng.uniform(0.3, 0.9))))


@leaking("history")
def a_dict_on_an_object(rng, block):
    logger = types.SimpleNamespace(history={})
    yield from growing(lambda: logger.history.update({len(logger.history): {"image": block(0.5)}}))


@leaking("<closure>.seen")
def a_closure(rng, block):
    def recorder():
        seen = []
        return lambda: seen.append(block(0.5))

    yield from growing(recorder())


@leaking("<closure>.outputs")
def a_forward_hook(rng, block):
    def attach(layer):
        outputs = []
        layer.register_forward_post_hook(lambda layer, inputs, output: outputs.append(block(0.5)))
        return layer

    model = attach(paddle.nn.Identity())
    yield from growing(lambda: model(paddle.ones([1])))


@leaking("<cache>")
def an_lru_cache_with_no_limit(rng, block):
    load = functools.lru_cache(maxsize=None)(lambda index: block(0.5))
    yield from growing(lambda: load(rng.random()))


@leaking("<defaults>")
def a_default_argument(rng, block):
    def note(notes=[]):  # noqa: B006
        notes.append(block(0.5))

    yield from growing(note)


@leaking("corners[...]")
def slices_that_pin_their_arrays(rng, block):
    corners = []
    yield from growing(lambda: corners.append(np.ones(MIB // 2, np.uint8)[:4]))


@leaking("model.cache[...]")
def graphs(rng, block):
    model = paddle.nn.Linear(1, 256)
    model.cache = []
    yield from growing(lambda: model.cache.append(model(paddle.ones([1024, 1])).tanh().mean()), 200)


@leaking("results[...]")
def what_each_evaluation_keeps(rng, block):
    results = []
    for epoch in range(12):
        yield from steps(500, epoch=epoch)
        yield from steps(5, "eval")
        results.append(block(80))


@leaking("kept[...]")
def a_fast_leak_in_a_short_run(rng, block):
    kept = []
    yield from growing(lambda: kept.append(block(8)), int(rng.integers(90, 150)))


@leaking("kept[...]")
def a_slow_leak(rng, block):
    kept = []
    yield from growing(lambda: kept.append(block(0.04)), 1500)


@leaking("kept[...]")
def a_long_leak(rng, block):
    kept = []
    yield from growing(lambda: kept.append(block(350 / 1024)), 1300)


@leaking("kept[...]")
def a_leak_that_outlasts_a_large_free(rng, block):
    kept, labels = [], [block(0.1) for _ in range(2000)]
    yield from growing(lambda: kept.append(block(0.3)), 300)
    labels.clear()
    yield from growing(lambda: kept.append(block(0.3)), 250)


@leaking("kept[...]")
def a_leak_beneath_garbage(rng, block):
    import gc

    def add():
        batch = types.SimpleNamespace(images=block(1))
        batch.itself = batch
        kept.append(block(0.25))

    gc.set_threshold(100_000)
    kept = []
    yield from growing(add, 700)


@leaking("kept[...]")
def a_leak_across_epochs(rng, block):
    kept = []
    for epoch in range(4):
        yield from growing(lambda: kept.append(block(0.3)), 250, epoch=epoch)


@leaking("kept[...]")
def a_leak_after_a_cache(rng, block):
    cache, kept = [], []
    yield from growing(lambda: cache.append(block(0.5)), 300)
    yield from steps(300)
    yield from growing(lambda: kept.append(block(0.3)), 700)


@leaking("kept[...]")
def a_leak_beside_a_deque_with_a_limit(rng, block):
    recent, kept = deque(maxlen=300), []
    yield from growing(lambda: (recent.append(block(0.6)), kept.append(block(0.2))), 1200)


@leaking("kept[...]")
def a_leak_under_a_sawtooth(rng, block):
    kept = []
    for epoch in range(8):
        predictions = []
        add = lambda predictions=predictions: (predictions.append(block(0.5)), kept.append(block(0.1)))  # noqa: E731
        yield from growing(add, 250, epoch=epoch)
        predictions.clear()


@leaking(None)
def a_leak_in_c(rng, block):
    import ctypes

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    yield from growing(lambda: ctypes.memset(libc.malloc(MIB // 2), 1, MIB // 2))


def run(loop, seed):
    """The severities that were ever recorded, the findings that stand at the end, and the steps taken at the first.

    `taken_back` lists the holders of the findings that were said to have stopped.
    """

    def block(mebibytes):
        size = int(mebibytes * MIB) // 4
        return paddle.ones([size]) if seed % 2 else np.ones(size, np.float32)

    severities, first = set(), None
    generator = loop(np.random.default_rng(seed), block)
    with paddle_memsafe.watch(log_dir=".") as watched:
        for count, arguments in enumerate(generator):
            # The loop's variables, which a loop that is no generator would have in the calling frame.
            watched.recorder.roots.update(variables_of(generator))
            watched.step(**arguments)
            if leaks := [finding for finding in watched.findings if finding.code == "leak"]:
                severities |= {finding.severity for finding in leaks}
                first = first or count
    last = [[found.severity, found.details.get("holder")] for found in watched.findings if found.code == "leak"]
    severities |= {severity for severity, _ in last}
    lines = map(json.loads, watched.recorder.journal.writer.path.read_text().splitlines())
    taken_back = [line.get("holder") for line in lines if "withdrawn" in line]
    return {"severities": sorted(severities), "last": last, "first": first, "taken_back": taken_back}


def variables_of(generator):
    inner = variables_of(generator.gi_yieldfrom) if hasattr(generator.gi_yieldfrom, "gi_frame") else {}
    return {**inner, **generator.gi_frame.f_locals}


def in_a_fork(loop, seed):
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                result = run(loop, seed)
                with open("result", "w") as file:
                    json.dump(result, file)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)
        with open(f"{folder}/result") as file:
            return json.load(file)


def in_a_fresh_python(loop, seed):
    module = os.path.splitext(os.path.basename(loop.__code__.co_filename))[0]
    code = f"import json, loops, {module}; print(json.dumps(loops.run({module}.{loop.__name__}, {seed})))"
    search_path = os.pathsep.join([os.path.dirname(loop.__code__.co_filename), *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONPATH": search_path}
        output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    loops = {**HEALTHY, **LEAKING}
    seeds = [int(seed) for seed in os.environ.get("LOOP_SEEDS", "0,1").split(",")]
    names = [name for name in loops if name in sys.argv] or list(loops)
    run_apart = in_a_fresh_python if "--fresh" in sys.argv else in_a_fork
    print("RESULT", json.dumps({name: [run_apart(loops[name][0], seed) for seed in seeds] for name in names}))
