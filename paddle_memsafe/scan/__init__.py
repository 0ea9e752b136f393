"""Predicts, from headers and labels alone, which samples will fail. Nothing here imports Paddle or a trainer."""

from .scanner import scan_dataset

__all__ = ["scan_dataset"]
