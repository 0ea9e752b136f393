"""`MemSafeCallback`, given to PaddleDetection's `register_callbacks`."""

import json

import pytest
from ppdet.engine.callbacks import Callback, ComposeCallback

from paddle_memsafe import MemSafeCallback, MemSafeError, RleMasks, disable
from tests.support.det_inprocess import trainer_for
from tests.support.det_project import write_config
from tests.support.process import python
from tests.support.reports import as_json

pytestmark = pytest.mark.trainer


class Counting(Callback):
    steps = 0

    def on_step_end(self, status):
        self.steps += 1


def steps_in(folder):
    return as_json("report", folder)["ranks"][0]["steps"]


def test_training_among_other_callbacks(project, tmp_path):
    write_config(project, tmp_path, TrainDataset={"sample_num": 4}, TrainReader={"batch_size": 2}, epoch=1)
    with trainer_for(tmp_path, "train") as trainer:
        first, second, later = (Counting(trainer) for _ in range(3))
        trainer.register_callbacks([first, MemSafeCallback(log_dir=tmp_path / "logs"), second])
        trainer.register_callbacks([later])
        trainer.train()
    assert (first.steps, second.steps, later.steps, steps_in(tmp_path / "logs")) == (2, 2, 2, {"train": 2})


def test_prediction_is_protected_with_the_callbacks_settings(project, tmp_path):
    def predict(callback):
        with trainer_for(write_config(project, tmp_path), "test") as trainer:
            trainer.register_callbacks([callback])
            return trainer.predict([str(project / "data/val/img/0.jpg")], output_dir=str(tmp_path), visualize=False)

    callback = MemSafeCallback(log_dir=tmp_path / "logs")
    disable()  # a callback outlives that
    assert isinstance(predict(callback)[0]["mask"], RleMasks)
    assert steps_in(tmp_path / "logs") == {"predict": 1}
    assert not isinstance(predict(MemSafeCallback(paste="off"))[0]["mask"], RleMasks)


SCRIPTS = {
    "first used in the call": """
import det_tool, paddle_memsafe
trainer = det_tool.build("job.yml", "eval")
trainer.register_callbacks([paddle_memsafe.MemSafeCallback(log_dir="logs")])
trainer.evaluate()
""",
    "made before ppdet is imported": """
from paddle_memsafe import MemSafeCallback
callback = MemSafeCallback(log_dir="logs")
import det_tool
trainer = det_tool.build("job.yml", "eval")
trainer.register_callbacks([callback])
trainer.evaluate()
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_evaluation_in_a_new_process(project, tmp_path, name):
    write_config(project, tmp_path, EvalDataset={"sample_num": 2})
    run = python("-c", SCRIPTS[name], cwd=tmp_path)
    assert run.status == 0, run.err
    assert "active for PaddleDetection: paste=rle" in run.err
    assert steps_in(tmp_path / "logs") == {"eval": 2}
    assert json.loads(next(tmp_path.rglob("mask.json")).read_text())


def test_a_list_of_callbacks_that_no_trainer_owns():
    with pytest.raises(MemSafeError, match="register_callbacks"):
        ComposeCallback([MemSafeCallback()])
