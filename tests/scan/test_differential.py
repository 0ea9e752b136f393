"""`scan` against PaddleDetection's own loader, on generated COCO and VOC sets with planted faults."""

import copy
import json
import random
import shlex
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml

from paddle_memsafe import MemSafeError, scan_dataset
from paddle_memsafe.cli import main
from tests.support.images import encoded

pytestmark = pytest.mark.trainer
COUNT = 3
TRANSFORMS = [{"Decode": {}}, {"RandomFlip": {"prob": 1.0}}, {"Resize": {"target_size": 32, "keep_ratio": False}}]
GONE = object()


def outcome(dataset, count=COUNT):
    """`stops`, `whole`, or `partial` where the trainer goes on without some image."""
    from ppdet.data import source
    from ppdet.data.reader import TrainReader

    options = {key: value for key, value in dataset.items() if key != "name"}
    reader = TrainReader(TRANSFORMS, collate_batch=False)
    try:
        data = getattr(source, dataset["name"])(**options)
        data.parse_dataset()
        data.set_transform(reader._sample_transforms)
        data.set_kwargs()
        for index in range(len(data)):
            paddle.to_tensor(np.asarray(reader._batch_transforms([data[index]])["im_id"]))
    except Exception:
        return "stops"
    return "whole" if len(data) == count else "partial" if len(data) else "stops"


def compare(dataset):
    """Hold the scan to what the trainer does. If `mend` is the fix, the trainer must then load all of the copy."""
    config = {"architecture": "YOLOv3", "TrainDataset": dataset, "TrainReader": {"sample_transforms": TRANSFORMS}}
    Path("job.yml").write_text(yaml.safe_dump(config))
    try:
        errors = [finding for finding in scan_dataset("job.yml", budget="16GiB") if finding.severity == "error"]
    except MemSafeError as error:
        errors = [error]
    result = outcome(dataset)
    assert result == "partial" or bool(errors) == (result == "stops"), (result, errors)
    if errors and all("command" in getattr(error, "details", {}) for error in errors):
        assert main(shlex.split(errors[0].details["command"])[1:]) == 0
        mended = errors[0].details["options"][0].partition("=")[2]
        assert outcome({**dataset, "anno_path": mended}) != "stops"
        assert scan_dataset("job.yml", errors[0].details["options"], budget="16GiB") == []
        Path(mended).unlink()
    return result


@pytest.fixture(autouse=True)
def _images(_in_tmp_path):
    for index in range(COUNT):
        Path(f"{index}.jpg").write_bytes(encoded())


COCO_FAULTS = [
    *(("images", key, GONE) for key in ("id", "file_name", "width", "height")),
    *(("images", "id", value) for value in (None, "1", 1.0, 0, [1])),
    *(("images", "width", value) for value in ("64", None, "wide", 64.0, 0)),
    *(("images", "file_name", value) for value in (7, "gone.jpg", "./1.jpg")),
    *(
        ("annotations", key, GONE)
        for key in ("id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation")
    ),
    *(("annotations", "id", value) for value in (0, "a", 2.5)),
    *(("annotations", "image_id", value) for value in (99, "1", 1.0)),
    *(("annotations", "category_id", value) for value in (9, "1", 1.0, None)),
    *(
        ("annotations", "bbox", value)
        for value in (None, [], [0] * 4, [1, 2, 3], [1, 2, 3, 4, 5], ["1", "2", "3", "4"])
    ),
    *(
        ("annotations", "bbox", value)
        for value in ([1, 1, 0, 5], [1, 1, -5, 5], [1, 1, float("nan"), 5], [1, 1, None, 5])
    ),
    *(("annotations", "area", value) for value in (0, "81", None)),
    *(("annotations", "iscrowd", value) for value in (1, False, True)),
    *(("annotations", "segmentation", value) for value in ([], None, [1, 1, 9, 1, 9, 9], "x")),
    ("annotations", "ignore", 1),
    *(("categories", key, GONE) for key in ("id", "name")),
    *((None, key, GONE) for key in ("images", "annotations", "categories")),
    *((None, key, []) for key in ("annotations", "categories")),
]
SAVINGS = {
    "plain": str.encode,
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "GBK": lambda text: text.encode("gbk"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank line": lambda text: f"{text}\n\n".encode(),
    "doubled": lambda text: (text * 2).encode(),
    "cut": lambda text: text[:-9].encode(),
}


def coco_outcome(faults, polygons, saving="plain"):
    box = {"category_id": 1, "bbox": [1, 1, 9, 9], "area": 81, "iscrowd": 0, "segmentation": [[1, 1, 9, 1, 9, 9]]}
    data = {
        "images": [{"id": index, "file_name": f"{index}.jpg", "height": 48, "width": 64} for index in range(COUNT)],
        "annotations": [{"id": index, "image_id": index % COUNT, **copy.deepcopy(box)} for index in range(2 * COUNT)],
        "categories": [{"id": 2, "name": "木箱"}, {"id": 1, "name": "纸箱 和 托盘"}],
    }
    for part, key, value in sorted(faults, key=lambda fault: fault[0] is None):
        entry = data[part][1] if part else data
        entry.pop(key, None) if value is GONE else entry.update({key: value})
    Path("l.json").write_bytes(SAVINGS[saving](json.dumps(data, ensure_ascii=False, indent=1)))
    fields = ["image", "gt_bbox", "gt_class", *(["gt_poly"] if polygons else [])]
    return compare({"name": "COCODataSet", "dataset_dir": ".", "anno_path": "l.json", "data_fields": fields})


@pytest.mark.parametrize("polygons", [False, True])
@pytest.mark.parametrize(
    "fault", COCO_FAULTS, ids=lambda fault: f"{fault[0]}.{fault[1]}={fault[2]!r:.14}".split("<")[0]
)
def test_coco_with_one_fault(fault, polygons):
    coco_outcome([fault], polygons)


def test_coco_with_several_faults():
    rng = random.Random(0)
    results = [
        coco_outcome(
            rng.sample(COCO_FAULTS, rng.choice([0, 2, 3])), rng.random() < 0.5, rng.choice(["plain", *SAVINGS])
        )
        for _ in range(300)
    ]
    assert min(map(results.count, ["stops", "whole"])) > 30


def test_a_box_only_model_loads_any_segmentation():
    for shape in ([[1, 1, 9, 9]], [1, 1, 9, 1, 9, 9]):
        assert coco_outcome([("annotations", "segmentation", shape)], polygons=False) == "whole"


XML = (
    "<annotation><size><width>64</width><height>48</height></size><object><name>crate</name><difficult>0</difficult>"
    "<bndbox><xmin>4</xmin><ymin>4</ymin><xmax>24</xmax><ymax>24</ymax></bndbox></object></annotation>"
)
VOC_FAULTS = [
    ("<difficult>0</difficult>", ""),
    ("<difficult>0</difficult>", "<difficult/>"),
    ("<difficult>0", "<difficult>Unspecified"),
    ("<difficult>0", "<difficult>0.0"),
    ("<size><width>64</width><height>48</height></size>", ""),
    ("<width>64", "<width>"),
    ("<width>64", "<width> 64.0 "),
    ("<width>64", "<width>0"),
    ("<annotation>", '<?xml version="1.0" encoding="GBK"?><annotation>'),
    ("<annotation>", '<?xml version="1.0" encoding="ISO-8859-1"?><annotation>'),
    ("<annotation>", "\ufeff<annotation>"),
    ("<annotation>", "<annotation><id>x7</id>"),
    ("<annotation>", "<annotation><id>7</id>"),
    ("</annotation>", ""),
    ("<name>crate</name>", ""),
    ("<name>crate", "<name>"),
    ("<name>crate", "<name>Crate"),
    ("<name>crate", "<name> crate"),
    ("<xmin>4", "<xmin>4.5"),
    ("<xmin>4", "<xmin>4,5"),
    ("<xmin>4", "<xmin>90"),
    ("<xmin>4</xmin>", ""),
    ("bndbox", "robndbox"),
    ("1.jpg 1.xml", "1.jpg"),
    ("1.jpg 1.xml", "1.jpg\t1.xml  7"),
    ("1.jpg 1.xml", "1.jpg gone.xml"),
    ("1.jpg 1.xml", "\n1.jpg 1.xml"),
]


def voc_outcome(faults, saving="plain"):
    xml, listing = XML, "".join(f"{index}.jpg {index}.xml\n" for index in range(COUNT))
    for old, new in faults:
        xml, listing = xml.replace(old, new), listing.replace(old, new)
    for index in range(COUNT):
        Path(f"{index}.xml").write_bytes((xml if index == 1 else XML).encode())
    Path("l.txt").write_bytes(SAVINGS[saving](listing))
    Path("classes.txt").write_text("pallet\ncrate\n")
    dataset = {"name": "VOCDataSet", "dataset_dir": ".", "anno_path": "l.txt", "label_list": "classes.txt"}
    return compare({**dataset, "data_fields": ["image", "gt_bbox", "gt_class"]})


@pytest.mark.parametrize("fault", VOC_FAULTS, ids=lambda fault: fault[1] or f"no {fault[0]}")
def test_voc_with_one_fault(fault):
    voc_outcome([fault])


def test_voc_with_several_faults():
    rng = random.Random(0)
    results = [
        voc_outcome(rng.sample(VOC_FAULTS, rng.choice([0, 2, 3])), rng.choice(["plain", *SAVINGS])) for _ in range(200)
    ]
    assert min(map(results.count, ["stops", "whole"])) > 20
