"""Stand-ins for `DETRPostProcess`, which PaddleDetection's wheel lacks.

They have the real classes' signature, attributes and results, and like them enlarge every mask at once.
`det_stand_ins.py` compares them with a checkout.
"""

import paddle
from paddle.nn import functional


class _Shared:
    def __init__(
        self,
        num_classes,
        num_top_queries,
        use_focal_loss=True,
        with_mask=True,
        mask_threshold=0.5,
        use_avg_mask_score=False,
        bbox_decode_type="origin",
        dual_queries=False,
        dual_groups=0,
    ):
        self.num_classes = num_classes
        self.num_top_queries = num_top_queries
        self.use_focal_loss = use_focal_loss
        self.with_mask = with_mask
        self.mask_threshold = mask_threshold
        self.use_avg_mask_score = use_avg_mask_score
        self.bbox_decode_type = bbox_decode_type
        self.dual_queries = dual_queries
        self.dual_groups = dual_groups

    def choose(self, logits):
        """The best queries of one image, with their labels and scores."""
        if self.dual_queries:
            logits = logits[: len(logits) // (self.dual_groups + 1)]
        if self.use_focal_loss:  # a query can be chosen once for each class
            scores, pairs = functional.sigmoid(logits).flatten().topk(self.num_top_queries)
            return pairs // self.num_classes, pairs % self.num_classes, scores
        probabilities = functional.softmax(logits)[:, : self.num_classes]  # the last column is the background
        scores, queries = probabilities.max(axis=1).topk(self.num_top_queries)
        return queries, paddle.gather(probabilities.argmax(axis=1), queries), scores

    def detect(self, boxes, logits, extent):
        """For a batch of one: the chosen queries, and their rows of label, score and corners in pixels of `extent`."""
        queries, labels, scores = self.choose(logits[0])
        x, y, width, height = paddle.gather(boxes[0], queries).unbind(axis=1)
        rows, columns = extent[0].tolist()
        corners = [
            (x - width / 2) * columns,
            (y - height / 2) * rows,
            (x + width / 2) * columns,
            (y + height / 2) * rows,
        ]
        return queries, paddle.stack([labels.astype("float32"), scores, *corners], axis=1)

    def _mask_postprocess(self, logits, rows):
        """Threshold `[K, height, width]` logits, and weigh the scores in `rows` by them if asked to."""
        probabilities = functional.sigmoid(logits)
        inside = (probabilities > self.mask_threshold).astype("float32")
        if self.use_avg_mask_score:
            rows[:, 1] *= (probabilities * inside).sum(axis=[1, 2]) / (inside.sum(axis=[1, 2]) + 1e-6)
        return inside.astype("int32")


def _original_size(im_shape, scale_factor):
    return (im_shape / scale_factor + 0.5).floor()


def _enlarged_without_padding(masks, stride, im_shape):
    height, width = map(int, im_shape[0].tolist())
    return functional.interpolate(masks, scale_factor=stride, mode="bilinear")[:, :, :height, :width]


class Release27(_Shared):
    """Masks always go by way of the input resolution, and all queries are enlarged before any is chosen."""

    def __call__(self, head_out, im_shape, scale_factor, pad_shape):
        boxes, logits, masks = head_out
        size = _original_size(im_shape, scale_factor)
        extent = pad_shape / im_shape * size if self.bbox_decode_type == "pad" else size
        queries, rows = self.detect(boxes, logits, extent)
        output = None
        if self.with_mask:
            masks = _enlarged_without_padding(masks, 4, im_shape)
            masks = functional.interpolate(masks, size[0].astype("int32").tolist(), mode="bilinear")
            output = self._mask_postprocess(paddle.gather(masks[0], queries), rows)
        return rows, paddle.to_tensor([len(rows)], "int32"), output


class Develop(_Shared):
    """From 2.8 on: masks go by way of the input resolution only where there is padding to remove."""

    def __init__(self, mask_stride=4, **options):
        super().__init__(**options)
        self.mask_stride = mask_stride

    def __call__(self, head_out, im_shape, scale_factor, pad_shape):
        boxes, logits, masks = head_out
        size, padded = _original_size(im_shape, scale_factor), self.bbox_decode_type == "pad"
        queries, rows = self.detect(boxes, logits, pad_shape / im_shape * size if padded else size)
        output = None
        if self.with_mask:
            masks = paddle.gather(masks, queries, axis=1)
            if padded:
                masks = _enlarged_without_padding(masks, self.mask_stride, im_shape)
            masks = functional.interpolate(masks, size[0].astype("int32").tolist(), mode="bilinear")
            output = self._mask_postprocess(masks[0], rows)
        return rows, paddle.to_tensor([len(rows)], "int32"), output
