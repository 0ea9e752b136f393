"""The parts of PaddleDetection's classes that this integration uses."""

from __future__ import annotations

from typing import Any, Protocol

from ..frameworks.paddle.protocols import Layer, Optimizer

__all__ = ["DetectionTrainer"]


class DetectionTrainer(Protocol):
    """A `ppdet.engine.Trainer`. One that was built for evaluation has nothing of what only training needs."""

    cfg: Any
    model: Layer
    status: dict[str, Any]
    loader: Any
    optimizer: Optimizer
    lr: object
    ema: Any
    start_epoch: int
    use_amp: bool
    amp_level: str
    use_ema: bool
    _local_rank: int
    _callbacks: list[Any]
    _compose_callback: Any

    def train(self, validate: bool = False) -> None: ...
    def register_callbacks(self, callbacks: list[Any]) -> None: ...
    def resume_weights(self, weights: str) -> None: ...
