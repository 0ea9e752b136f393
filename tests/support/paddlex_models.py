"""PaddleX's own Layers, small and untrained, exported as its released models are. Knows nothing of the toolkit."""

from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle.static import InputSpec

LAYOUT_SIDE = 320


class Unwarping(paddle.nn.Layer):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, image):
        return self.net([image])[0]


class Layout(paddle.nn.Layer):
    """As `RTDETR.forward`, which makes a Python list as long as the batch, and so cannot be exported."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, im_shape, image, scale_factor):
        decoded = self.net.model(image)
        last = decoded["intermediate_reference_points"][:, -1], decoded["intermediate_logits"][:, -1]
        return self.net.post_process(last, im_shape, scale_factor, None)


def export(layer, folder, **shapes):
    """It has an input for each keyword."""
    layer.eval()
    specs = [InputSpec(shape, "float32", name) for name, shape in shapes.items()]
    paddle.jit.save(layer, str(Path(folder, "inference")), specs)
    return folder


def _itself(value):
    return value


def _transposed(value, axes):
    """RT-DETR leaves out a last axis that stays in place, which only Paddle's eager mode allows."""
    return paddle.transpose(value, [*axes, *range(len(axes), value.ndim)])


def uvdoc(folder):
    from paddlex.inference.models.image_unwarping.modeling.uvdoc import UVDocConfig, UVDocNet

    paddle.seed(0)
    backbone = {
        "resnet_head": [[3, 8], [8, 8]],
        "resnet_configs": [[[8, 8, 1, False]]],
        "stage_configs": [[[8, 2]]],
    }
    sizes = {"bridge_connector": [8, 8], "out_point_positions2D": [[8, 8], [8, 2]], "upsample_size": [96, 64]}
    net = UVDocNet(UVDocConfig(backbone_config=backbone, **sizes))
    with mock.patch.multiple(paddle.pir.Value, cpu=_itself, numpy=_itself, create=True):  # it ends with an array
        return export(Unwarping(net), folder, image=[None, 3, None, None])


def layout(folder):
    """RT-DETR, which PP-DocLayout-L and the table cell detectors are."""
    from paddlex.inference.models.object_detection.modeling.rt_detr import RTDETR, RTDETRConfig

    paddle.seed(0)
    backbone = {
        "stem_channels": [3, 32, 16],
        "hidden_sizes": [16] * 4,
        **{f"stage_{kind}_channels": [16] * 4 for kind in ("in", "mid", "out")},
        **{name: [1] * 4 for name in ("stage_num_blocks", "stage_numb_of_layers")},
    }
    widths = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 16)
    channels = dict.fromkeys(("encoder_in_channels", "decoder_in_channels"), [16] * 3)
    heads = dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
    config = RTDETRConfig(
        backbone_config=backbone, **widths, **channels, **heads, decoder_layers=1, num_queries=10, num_labels=3
    )
    image = [None, 3, LAYOUT_SIDE, LAYOUT_SIDE]
    with mock.patch.object(paddle.pir.Value, "transpose", _transposed):
        return export(Layout(RTDETR(config)), folder, im_shape=[None, 2], image=image, scale_factor=[None, 2])


def layout_inputs(batch):
    sizes = np.full((batch, 2), LAYOUT_SIDE, np.float32)
    return [sizes, noise(batch, 3, LAYOUT_SIDE, LAYOUT_SIDE), noise(batch, 2) + 0.5]


def runner(name, folder):
    from paddlex.inference.models.runners import PaddleStaticRunner

    return PaddleStaticRunner(name, folder, "inference", {"device_type": "cpu", "run_mode": "paddle", "cpu_threads": 1})


def vision_encoder():
    """A function from the side of a square grid of patches to its features, called as PaddleOCR-VL calls it."""
    from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._siglip import PaddleOCRVisionConfig, SiglipVisionModel

    paddle.seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    encoder = SiglipVisionModel(PaddleOCRVisionConfig(**sizes, image_size=16, patch_size=2))
    encoder.eval()

    @paddle.no_grad()
    def encode(side):
        patches = side * side
        features = encoder(
            pixel_values=paddle.to_tensor(noise(1, patches, 3, 2, 2)),
            image_grid_thw=[(1, side, side)],
            position_ids=paddle.arange(patches),
            vision_return_embed_list=True,
            interpolate_pos_encoding=True,
            sample_indices=paddle.zeros([patches], "int64"),
            cu_seqlens=paddle.to_tensor([0, patches], "int32"),
            return_pooler_output=False,
            use_rope=True,
            window_size=-1,
        )
        return [features.last_hidden_state[0].numpy()]

    return encode


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)
