"""Runs a network on a large image in little memory, with the same output.

A layer is *local* if each row of its output depends only on nearby rows of its input. It can then run on one horizontal
*band* after another. Each band is read with a *halo* of extra rows, whose output is thrown away. Convolutions are
local, and so is any block made only of them. A block with global pooling is not: it runs on the whole map, and the
local layers inside it run in bands.

| Module | Answers |
|---|---|
| `trace` | Which layers does the network call, and what memory does each take? |
| `locality` | Is this layer local, and what are its halo and its alignment? |
| `releasing` | Which maps does a layer hold for longer than it needs them? |
| `planning` | Which layers must run in bands, and how tall can the bands be? |
| `stitching` | Runs one layer in bands |
| `executor` | Runs the network by the plan |
| `backend` | What all of these need from a framework |

A *map* is a floating-point `[batch, channels, height, width]` tensor with more than one row.
"""

from .executor import BandExecutor, BandsDoNotFit

__all__ = ["BandExecutor", "BandsDoNotFit"]
