"""The frontend for a folder that a deployed PaddleOCR model will read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....errors import MemSafeError
from ....input_costs import PADDLEOCR_2, PADDLEX, Page, PageCosts, mupdf_page, pdfium_page
from ....scan.frontends.deployed import Deployment
from ....scan.resize import ResizeRule, Size, TransformTable
from ....scan.spec import Fix, ScanSpec
from ..costs import DEPLOYED_MODELS
from .transforms import TRANSFORMS

__all__ = ["DEPLOYED_MODELS", "describe_deployment"]

_LINE_HEIGHT = 48
_LEAST_LINE_WIDTH = 320
_LIMIT_TYPES = ("min", "max")


@dataclass(frozen=True)
class _Api:
    """How one major release of PaddleOCR resizes by default, and what its arguments are called."""

    limit_side_len: int
    limit_type: str
    max_side_limit: float
    max_line_width: float
    prefix: str
    page_costs: PageCosts
    pdf_page: Callable[[float, float], Page]


_APIS = {
    2: _Api(960, "max", float("inf"), float("inf"), "det_", PADDLEOCR_2, mupdf_page),
    3: _Api(64, "min", 4000, 3200, "text_det_", PADDLEX, pdfium_page),
}


def describe_deployment(spec: ScanSpec, deployment: Deployment) -> None:
    """Hold the one split of a folder's spec against that model, in place of the cautious case."""
    if deployment.paddleocr not in _APIS:
        raise MemSafeError(f"unknown PaddleOCR release {deployment.paddleocr!r}; choose 2 or 3")
    api, (split,) = _APIS[deployment.paddleocr], spec.splits
    side = api.limit_side_len if deployment.limit_side_len is None else deployment.limit_side_len
    limit_type = deployment.limit_type or api.limit_type
    if limit_type not in _LIMIT_TYPES or side < 1:
        raise MemSafeError("the limit on a side must be a positive number, and its type min or max")

    split.network, split.is_exported = DEPLOYED_MODELS[deployment.model], True
    split.mask_head, split.trains, split.draws_border_maps = None, False, False
    split.page_costs, split.pdf_page = PageCosts() if split.network.reads_lines else api.page_costs, api.pdf_page
    spec.caveat, spec.model = "", f"{deployment.model} in PaddleOCR {deployment.paddleocr}"
    if split.network.reads_lines:
        table = TransformTable({"line": lambda size, options: _line_size(size, api)}, {}, "")
        split.resize = ResizeRule([("line", {})], table, "")
        split.own_fix = lambda longest_side: Fix(
            "Cut the line into shorter ones, or call paddle_memsafe.enable() first."
        )
        return
    options = {"limit_side_len": side, "limit_type": limit_type, "max_side_limit": api.max_side_limit}
    split.resize = ResizeRule([("DetResizeForTest", options)], TRANSFORMS, "")
    spec.model += f", {api.prefix}limit_side_len={side}, {api.prefix}limit_type={limit_type}"
    spec.not_examined.append("the memory of recognising the text that is found")
    split.own_fix = lambda longest_side: Fix(
        "Call paddle_memsafe.enable() before PaddleOCR(), or start your script with paddle-memsafe run. To scale pages "
        f'down instead: PaddleOCR({api.prefix}limit_side_len={longest_side}, {api.prefix}limit_type="max")'
    )


def _line_size(size: Size, api: _Api) -> Size:
    return _LINE_HEIGHT, int(min(api.max_line_width, max(_LEAST_LINE_WIDTH, _LINE_HEIGHT * size[1] / size[0])))
