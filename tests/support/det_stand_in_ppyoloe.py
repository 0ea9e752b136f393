"""Stand-ins for `PPYOLOEInsHead`, which PaddleDetection's wheel lacks.

They have the real post-processing's signature, attributes and results, and like it enlarge every mask at once and
rescale the boxes in place. `det_stand_ins.py` compares them with a checkout.
"""

import paddle
from paddle.nn import functional


def process_mask_upsample(prototypes, coefficients, boxes, shape):
    """`[N, *shape]` probabilities: each instance's mix of the `[C, h, w]` prototypes, and zero outside its box."""
    mixed = paddle.matmul(coefficients, prototypes.flatten(1)).reshape([1, -1, *prototypes.shape[1:]])
    masks = functional.interpolate(functional.sigmoid(mixed), list(shape), mode="bilinear")[0]
    left, top, right, bottom = (side.unsqueeze(1) for side in boxes.unbind(axis=1))
    ys, xs = (paddle.arange(side, dtype="float32").unsqueeze(0) for side in shape)
    rows = paddle.logical_and(top <= ys, ys < bottom).astype("float32")
    columns = paddle.logical_and(left <= xs, xs < right).astype("float32")
    return masks * rows.unsqueeze(2) * columns.unsqueeze(1)


def _image_size(im_shape, scale_factor, to_pixels=int):
    return [to_pixels(side) for side in (im_shape / scale_factor)[0].tolist()]


def _resized(masks, scale_factor, size):
    padded_size = [int((side / scale).round()) for side, scale in zip(masks.shape[1:], scale_factor[0])]
    return functional.interpolate(masks.unsqueeze(0), padded_size, mode="bilinear")[0, :, : size[0], : size[1]]


def _rescale_in_place(rows, scale_factor):
    scale_y, scale_x = scale_factor[0].tolist()
    rows[:, 2:] /= paddle.to_tensor([scale_x, scale_y, scale_x, scale_y])


class Release28(paddle.nn.Layer):
    def __init__(self, nms, mask_thr_binary=0.5):
        super().__init__()
        self.nms = nms
        self.mask_thr_binary = mask_thr_binary
        self.exclude_post_process = False

    def detect(self, head_outs):
        """The `[N, 6]` rows that NMS leaves, in the input's pixels; their count; and their anchors' indices."""
        scores, distances, _, _, anchors, strides = head_outs
        corners = paddle.concat([anchors - distances[:, :, :2], anchors + distances[:, :, 2:]], axis=2)
        return self.nms(corners * strides, scores)

    def post_process(self, head_outs, im_shape, scale_factor, infer_shape=(640, 640), rescale=True):
        if getattr(self, "export_mode", False) and hasattr(self, "export_post_process"):
            return self.export_post_process(head_outs, im_shape, scale_factor, infer_shape, rescale)
        assert not self.exclude_post_process
        rows, count, kept = self.detect(head_outs)
        if not count.sum():
            blank = paddle.zeros([1, *_image_size(im_shape, scale_factor)])
            return paddle.zeros([1, 6]), paddle.ones([1], "int32"), blank, kept
        coefficients = paddle.gather(head_outs[2][0].T, kept.flatten())
        masks = process_mask_upsample(head_outs[3][0], coefficients, rows[:, 2:], infer_shape)
        if rescale:
            on_npu = "npu" in paddle.device.get_all_custom_device_type()
            masks = _resized(masks, scale_factor, _image_size(im_shape, scale_factor, round if on_npu else int))
        _rescale_in_place(rows, scale_factor)
        return rows, count, (masks > self.mask_thr_binary).astype("float32"), kept


class Develop(Release28):
    """Takes another method, with bool masks and no placeholder, once an export has set `export_mode`."""

    post_process = Release28.post_process  # a patch applies to a class's own methods

    def export_post_process(self, head_outs, im_shape, scale_factor, infer_shape=(640, 640), rescale=True):
        assert not self.exclude_post_process
        rows, count, kept = self.detect(head_outs)
        coefficients = paddle.gather(head_outs[2][0].T, kept.flatten())
        masks = process_mask_upsample(head_outs[3][0], coefficients, rows[:, 2:], infer_shape)
        if rescale:
            masks = _resized(masks, scale_factor, _image_size(im_shape, scale_factor))
        _rescale_in_place(rows, scale_factor)
        return rows, count, masks > self.mask_thr_binary, kept
