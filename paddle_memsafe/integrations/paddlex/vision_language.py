"""PaddleOCR-VL: the pages that its pipeline holds at once, and the attention of its vision encoder."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...guards.attention import Attention, run_attention
from ...runtime import Patch, settings, when_on
from ...runtime.service import service
from ...terms import Protection
from ..frameworks.paddle.protocols import Tensor
from ..shared.comparing import require_agreement
from ..shared.deployed.devices import device_named
from ..shared.deployed.models import input_name

__all__ = ["PATCHES"]

_PAGES_AT_ONCE = 8  # the batch of its layout model. The language model reads one block at a time
_BYTES_OF_A_SCORE = 16  # the product, its sum with a mask or its cast, and the softmax with its scratch
_CHUNKED = "chunked"


def _predict(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stock reads 64 pages at once, and its threads read up to 64 such batches ahead. No page's result depends on that.

    Those threads would also turn a BudgetError into a RuntimeError. A server gets stock's batches, to keep it busy.
    """
    pipeline = copy.copy(self)
    if getattr(self.vl_rec_model, "_genai_client", None) is None:
        pipeline.batch_sampler = copy.copy(self.batch_sampler)
        pipeline.batch_sampler.batch_size = min(self.batch_sampler.batch_size, _PAGES_AT_ONCE)
    call = inspect.signature(stock).bind(pipeline, *args, **kwargs)
    call.arguments["use_queues"] = False
    return stock(*call.args, **call.kwargs)


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Inputs are `[batch, heads, patches, channels]`. In chunks there are no weights to return, which no caller uses."""
    import paddle

    attend = functools.partial(stock, module, scaling=scaling, dropout=dropout, **kwargs)
    if module.training:
        return attend(query, key, value, attention_mask)

    def run_chunked(rows: int) -> tuple[Tensor, None]:
        require_agreement((_attend, stock), lambda: _chunks_agree(attend))
        output = _in_chunks(attend, query, key, value, attention_mask, rows)
        service().note_adjustment(_CHUNKED, is_exact=True)
        return output, None

    service().begin_step(query.shape)
    device = device_named(paddle.get_device())
    row_bytes = _BYTES_OF_A_SCORE * math.prod(key.shape[:3])
    whole = functools.partial(attend, query, key, value, attention_mask)
    attention = Attention(input_name(), query.shape[2], row_bytes, whole, run_chunked)
    return run_attention(attention, device.memory, device.gate, settings().oversize, settings().budget)


def _in_chunks(attend: Callable[..., Any], query: Any, key: Any, value: Any, mask: Any, rows: int) -> Tensor:
    """A query's result depends on no other query, so stock's own code is given some at a time."""
    import paddle

    outputs = []
    with paddle.no_grad():  # a graph would keep every chunk's scores
        for start in range(0, query.shape[2], rows):
            has_rows = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
            own_mask = mask[..., start : start + rows, :] if has_rows else mask
            outputs.append(attend(query[:, :, start : start + rows], key, value, own_mask)[0])
    return paddle.concat(outputs, axis=1)


def _chunks_agree(attend: Callable[..., Any]) -> bool:
    """A fork may treat a query by its position, as a causal mask does."""
    import paddle

    random = np.random.default_rng(0)
    query, key, value, mask = (paddle.to_tensor(random.normal(size=(1, 2, 7, 7)).astype(np.float32)) for _ in range(4))
    pairs = [
        (attend(query, key, value, each)[0], _in_chunks(attend, query, key, value, each, 3)) for each in (None, mask)
    ]
    return all(
        whole.shape == ours.shape and np.allclose(whole.numpy(), ours.numpy(), atol=1e-3) for whole, ours in pairs
    )


# Releases before 3.3 have no PaddleOCR-VL.
_patch = functools.partial(Patch, when=when_on("oversize"), optional=True, guard=Protection.LARGE_INPUTS)
PATCHES = [
    _patch(
        "paddlex.inference.pipelines.paddleocr_vl.pipeline",
        "_PaddleOCRVLPipeline.predict",
        "self input ...",
        _predict,
        "the pages that PaddleOCR-VL holds at once",
        uses="batch_sampler use_queues vl_rec_model",
    ),
    _patch(
        "paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._siglip",
        "eager_attention_forward",
        "module query key value attention_mask scaling dropout kwargs",
        _attend,
        "the attention of PaddleOCR-VL's vision encoder",
        uses="matmul softmax",
        in_model=True,
    ),
]
