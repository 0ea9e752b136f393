"""Runs an exported model in bands. Its program is cut into pieces, and each piece runs in a small predictor of its own.

| Module | Answers |
|---|---|
| `program`, with `pdmodel` and `pir` for the two formats | Which operations does the model have? |
| `weights` | Where in the model's second file is each weight? |
| `roles` | Which operations are known, and which rows do they read? |
| `batches` | Does any sample of a batch affect another? |
| `footprint` | What would an operation, or the whole program, take? |
| `outline` | Keeps those two answers for a guard |
| `pieces` | Which operations run together, so that the engine can still fuse them? |
| `runners` | Runs one piece |
| `overhead` | What do those predictors take, beside their maps? |
| `calls` | Builds the graph for one input, and hands it to the band engine |
| `model` | Loads all this once, and runs it within a budget |
"""

from .model import ExportedModel
from .outline import Outline
from .runners import Engine

__all__ = ["Engine", "ExportedModel", "Outline"]
