"""Runs a graph of operators on a large image in little memory, with the same output.

A *map* is a `[batch, channels, height, width]` tensor. An operator is *local* along an axis if each row of its output
depends only on nearby rows of its input. Here "row" stands for a column too, when bands run along the width.

A *sweep* moves down the image one *band* at a time. At each step every local operator makes its next few rows, and only
the rows that some operator will still read are held. So no row of a convolution is computed twice in a sweep.

| Module | Answers |
|---|---|
| `operators` | Which rows does each known operator read? It is all that makes bands exact |
| `graph` | What is to be computed, from what? |
| `stages` | Which sweeps are needed, and which maps are kept whole between them? |
| `schedule` | Which rows does each operator make at each step of a sweep, and what memory does that take? |
| `planning` | Which choice of axis, kept maps and band height fits the budget in the least time? |
| `executor`, `rows`, `reductions` | Run a plan |
"""

from .executor import evaluate
from .graph import Node
from .planning import BandsDoNotFit, Tuning, plan
from .rows import Arrays, NumpyArrays

__all__ = ["Arrays", "BandsDoNotFit", "Node", "NumpyArrays", "Tuning", "evaluate", "plan"]
