"""A generated COCO data set: coloured circles, triangles and squares on dark noise."""

import json

import numpy as np
from PIL import Image, ImageDraw

CORNERS = {1: (24, 0), 2: (3, -np.pi / 2), 3: (4, np.pi / 4)}
COLOURS = {1: (230, 60, 60), 2: (60, 230, 60), 3: (70, 70, 240)}


def write_shapes(folder, sizes, seed=0, blank=()):
    """Write `img/N.jpg` for each (height, width), and `ann.json`. Images whose index is in `blank` show nothing."""
    rng = np.random.default_rng(seed)
    (folder / "img").mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index, (height, width) in enumerate(sizes):
        image = Image.fromarray(rng.integers(0, 60, (64, 96, 3), np.uint8)).resize((width, height), Image.NEAREST)
        for slot in rng.permutation(3)[: rng.integers(1, 4)]:
            category = int(rng.integers(1, 4))
            corners, turn = CORNERS[category]
            angles = turn + np.arange(corners) * 2 * np.pi / corners
            centre = np.array([16 + 32 * slot, rng.uniform(17, 47)])
            points = (centre + rng.uniform(10, 15) * np.c_[np.cos(angles), np.sin(angles)]) * [width / 96, height / 64]
            if index not in blank:
                ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=COLOURS[category])
            low, extent = points.min(axis=0), np.ptp(points, axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": category,
                    "iscrowd": 0,
                    "bbox": [*low, *extent],
                    "area": extent.prod(),
                    "segmentation": [points.ravel().tolist()],
                }
            )
        image.save(folder / "img" / f"{index}.jpg", quality=95)
        images.append({"id": index + 1, "file_name": f"{index}.jpg", "height": height, "width": width})
    categories = [{"id": i + 1, "name": name} for i, name in enumerate(["circle", "triangle", "square"])]
    data = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "ann.json").write_text(json.dumps(data))
    return folder
