"""Splits the computing of some maps into stages, and chooses which maps are kept whole between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .graph import HEIGHT, Node, pending_ancestors
from .operators import Reduction

__all__ = ["Stage", "stages_for"]


@dataclass(eq=False)
class Stage:
    """Gives `root` its whole value: by one run of its operator, or by a sweep."""

    root: Node
    swept: list[Node]
    """The local operators of the sweep, in order. The last is the root, or the map that the root reduces."""
    kept: set[Node] = field(default_factory=set)
    """Those of them that are written to a whole map."""
    reads: set[Node] = field(default_factory=set)
    """The whole maps that it reads."""
    frees: list[Node] = field(default_factory=list)
    """The whole maps that no later stage needs."""


def stages_for(targets: Sequence[Node], wanted: Collection[Node], axis: int, largest_kept: int) -> list[Stage]:
    """The stages that compute `targets`. Those of the `wanted` maps that lie on the way are kept too.

    A map that two sweeps need is kept if it takes at most `largest_kept` bytes. A larger one is computed again.
    """
    nodes = pending_ancestors(targets)
    roots = _roots(nodes, targets, axis, largest_kept)
    stages: list[Stage] = []
    last_made_in: dict[Node, Stage] = {}

    def is_whole(node: Node) -> bool:
        return node in roots or (node in last_made_in and (node.bytes <= largest_kept or node in wanted))

    for root in (node for node in nodes if node in roots):
        is_local = root.geometry(axis) is not None
        last = [root] if is_local else [node for node in root.inputs if node.value is None and not is_whole(node)]
        stage = Stage(root, pending_ancestors(last, stops_at=is_whole), {root} if is_local else set())
        stage.reads = {source for node in [root, *stage.swept] for source in node.inputs}.difference(stage.swept)
        for node in stage.reads - roots:
            if node.value is None:
                last_made_in[node].kept.add(node)
        stage.kept.update(node for node in stage.swept if node in wanted)
        last_made_in.update(dict.fromkeys(stage.swept, stage))
        stages.append(stage)
    last_reader = {node: stage for stage in stages for node in stage.reads}
    for node, stage in last_reader.items():
        if node.value is None and node not in targets and node not in wanted:
            stage.frees.append(node)
    return stages


def _roots(nodes: Sequence[Node], targets: Sequence[Node], axis: int, largest_kept: int) -> set[Node]:
    """The maps that must exist whole.

    A reduction runs as stock on its whole input if that may be kept. Otherwise it takes in one band after another.
    """
    roots = set(targets)
    for node in nodes:
        assert node.operator
        if node.geometry(axis):
            roots.update(source for source in node.inputs if node.broadcasts(source, axis))
            continue
        roots.add(node)
        kind = node.operator.reduction
        is_out_of_order = kind is Reduction.MEAN_IN_ORDER and axis != HEIGHT  # which would round differently
        if kind is None or is_out_of_order or node.inputs[0].bytes <= largest_kept:
            roots.update(node.inputs)
    return {node for node in roots if node.value is None}
