"""How a local layer's maps line up, and so where they can be cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

__all__ = ["Band", "Geometry", "count_units"]


def count_units(heights: Sequence[int], rows_per_unit: Sequence[int]) -> int:
    return min(height // rows for height, rows in zip(heights, rows_per_unit))


class Band(NamedTuple):
    """Ranges of units."""

    read: range
    keep: range


@dataclass(frozen=True)
class Geometry:
    """Heights are counted in *units*: the fewest rows by which every map in the layer moves a whole number of rows.

    A block with a stride of 4 has a unit of 4 input rows and 1 output row. A band is the whole input less some units at
    the top and some at the bottom. So every band has the whole input's odd rows left over, and is padded like it.
    """

    input_rows: tuple[int, ...]
    """For each input map, its rows in a unit."""
    output_rows: tuple[int, ...]
    """The same for each output map."""
    above: int
    """The units of halo above a band."""
    below: int
    """The same below. They also cover the first row of the next band, so that the two can be compared."""
    is_convolution: bool = False
    """Whether the layer is one plain convolution, for which the halo's output need not be computed."""
    experiment_bytes: float = 0
    """What it took to find this."""

    @property
    def halo(self) -> int:
        return self.above + self.below

    def bands(self, units: int, max_kept: int) -> Iterator[Band]:
        """Bands of about equal height that keep at most `max_kept` units each, apart from the last one's halo."""
        count = -(-units // max_kept)
        for index in range(count):
            start, stop = units * index // count, units * (index + 1) // count
            read = range(max(0, start - self.above), min(units, stop + self.below))
            if read.stop == units and not self.is_convolution:
                yield Band(read, range(start, units))
                return
            yield Band(read, range(start, stop))
