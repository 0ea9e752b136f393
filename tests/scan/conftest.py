import json
import shutil

import pytest

from tests.support import ocr_project
from tests.support.images import claiming
from tests.support.process import SUPPORT

BOX = ocr_project.rectangle(5, 5, 40, 20)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in images.items():
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else claiming(content))


@pytest.fixture
def coco(tmp_path):
    """Writes `job.yml` for Mask R-CNN, with `images` (name: size or bytes) as both splits."""

    def write(images, declared=None, boxes=None, extra=""):
        write_images(tmp_path / "data/img", images)
        data = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "a"}]}
        for index, (name, content) in enumerate(images.items()):
            height, width = (declared or {}).get(name, content if isinstance(content, tuple) else (48, 64))
            data["images"].append({"id": index, "file_name": name, "height": height, "width": width})
            box = {"image_id": index, "bbox": [1, 1, 9, 9], "area": 81, "segmentation": [[1, 1, 9, 1, 9, 9]]}
            for _ in range((boxes or {}).get(name, 1)):
                data["annotations"].append({"id": len(data["annotations"]), "category_id": 1, "iscrowd": 0, **box})
        (tmp_path / "data/ann.json").write_text(json.dumps(data, ensure_ascii=False), encoding="utf-8")
        shutil.copy(SUPPORT / "tiny_mask_rcnn.yml", "base.yml")
        datasets = "".join(
            f"{split}Dataset: !COCODataSet {{dataset_dir: data, image_dir: img, anno_path: ann.json}}\n"
            for split in ("Train", "Eval")
        )
        (tmp_path / "job.yml").write_text(f"_BASE_: [base.yml]\n{datasets}{extra}")
        return tmp_path / "data/ann.json"

    return write


@pytest.fixture
def ocr(tmp_path):
    """Writes `job.yml` for a PP-OCR server detector, with `images` as both splits."""

    def write(images, polygons=None, **options):
        folder = tmp_path / "pages"
        write_images(folder, images)
        labels = (json.dumps(ocr_project.label([(polygons or {}).get(name, BOX)])) for name in images)
        text = "".join(f"{name}\t{label}\n" for name, label in zip(images, labels))
        (folder / "labels.txt").write_text(text, encoding="utf-8")
        options.setdefault("Architecture", {"Backbone": {"name": "PPHGNet_small"}, "Neck": {"name": "LKPAN"}})
        ocr_project.write_config(tmp_path, folder, folder, **options)
        return folder / "labels.txt"

    return write
