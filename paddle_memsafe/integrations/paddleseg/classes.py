"""Finds each pixel's class without holding the logits of all classes at full size.

Between the network and the argmax, PaddleSeg only resizes, crops, flips and averages, and each of these treats every
class alone. So its own code runs once for each class, on that class's logits, and the best class so far is kept.
The network runs once: a stand-in for it hands out the classes in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...probes.heap import trim_heap
from ...runtime.rewiring import global_of, with_globals
from ..shared.comparing import are_equal

__all__ = ["Inference", "Logits", "agrees_on_a_small_image", "argmax_of", "classes_of"]

# Bytes for each pixel of the output: the best logit and its class, and stock's maps of one class with their copy.
_BYTES_A_PIXEL = 25
_MORE_IN_WINDOWS = 40
# For each pixel of the largest scale: the scaled image, one class's logits, and a flipped copy of both.
_MORE_IF_AUGMENTED = 32


@dataclass(frozen=True)
class Inference:
    """One call of stock `inference` or `aug_inference`, which has not been made yet."""

    stock: Callable[..., Any]
    arguments: Mapping[str, Any]

    def run(self, **changes: Any) -> Any:
        return self.stock(**{**self.arguments, **changes})

    def changed(self, **changes: Any) -> Inference:
        return replace(self, arguments={**self.arguments, **changes})

    @property
    def options(self) -> tuple[object, ...]:
        """All that decides which of stock's steps run."""
        names = ("scales", "flip_horizontal", "flip_vertical", "is_slide")
        return self.stock, *(repr(self.arguments.get(name)) for name in names)

    @property
    def is_augmented(self) -> bool:
        return "scales" in self.arguments

    @property
    def is_channels_last(self) -> bool:
        return getattr(self.arguments["model"], "data_format", "") == "NHWC"

    @property
    def resized_to(self) -> list[tuple[int, int]]:
        """The sizes that the logits are brought back to. A loader has put each entry's name in a list."""
        entries = [entry for entry in self.arguments["trans_info"] if entry[0] not in ("padding", ["padding"])]
        return [(int(size[0]), int(size[1])) for _, size in entries]

    @property
    def pixels(self) -> int:
        """Of the largest map of logits."""
        batch, _, *size = self.arguments["im"].shape
        return int(batch * max(map(math.prod, [size, *self.resized_to])))

    @property
    def scaled_pixels(self) -> int:
        """Of the input, at the largest scale of the augmentation if that enlarges it."""
        batch, _, height, width = self.arguments["im"].shape
        return int(batch * height * width * np.max(self.arguments.get("scales", 1), initial=1) ** 2)

    @property
    def only_crops(self) -> bool:
        """Whether each pixel's logits are those that the network gave it."""
        return not (self.is_augmented or self.arguments["is_slide"] or self.resized_to)

    @property
    def working_bytes(self) -> int:
        """What `classes_of` takes beside the network and its `Logits`."""
        in_windows = _MORE_IN_WINDOWS * max(self.pixels, self.scaled_pixels) if self.arguments["is_slide"] else 0
        return _BYTES_A_PIXEL * self.pixels + in_windows + _MORE_IF_AUGMENTED * self.scaled_pixels * self.is_augmented

    def bytes_after_network(self, classes: int) -> int:
        """The most that stock's own steps take, with the logits of all classes."""
        logits = self.scaled_pixels * (4 if self.is_augmented else 2)
        logits += self.arguments["im"].shape[0] * sum(map(math.prod, self.resized_to))
        logit_bytes = 8 if self.arguments["is_slide"] else 4
        # One class more stands for the counts of windows or the argmax.
        return (classes + 1) * logits * logit_bytes + _MORE_IF_AUGMENTED * self.scaled_pixels * self.is_augmented


@dataclass(frozen=True)
class Logits:
    """The output of one call of the network, in the smallest form that gives it exactly."""

    values: Any
    enlarge: Callable[[Any], Any] = lambda values: values
    """The network's last resizing, if that has been put off."""
    are_classes: bool = False
    """`values` is the argmax already. That is enough where the inference `only_crops`."""

    @property
    def bytes(self) -> int:
        return int(math.prod(self.values.shape) * self.values.element_size())

    def of_class(self, index: int) -> Any:
        return self.values if self.are_classes else self.enlarge(self.values[:, index : index + 1])


def classes_of(call: Inference, run_network: Callable[[Any], Logits]) -> Any:
    """The first result of `call`. `run_network` is given each image that stock would give to the model."""
    import paddle

    outputs: list[Logits] = []
    without_argmax = replace(call, stock=with_globals(call.stock, paddle=_WithoutArgmax(call.stock)))

    def logits_of(index: int) -> Any:
        earlier = iter(list(outputs))

        def model(image: Any) -> list[Any]:
            if index == 0:
                outputs.append(run_network(image))
                trim_heap()  # what its bands have left there would not serve the larger maps that follow
            return [(outputs[-1] if index == 0 else next(earlier)).of_class(index)]

        return without_argmax.run(model=_stand_in(call, model))[1]

    logits = logits_of(0)
    if outputs[0].are_classes:
        return logits
    count = outputs[0].values.shape[1]
    # NumPy can update in place. As in Paddle's argmax, the first of equal logits wins, and NaN never does.
    kind = np.float64 if logits.dtype == paddle.float64 else np.float32
    best = np.full(logits.shape, np.finfo(kind).min, kind)
    classes = np.zeros(logits.shape, np.min_scalar_type(count - 1))
    for index in range(count):
        logits = logits_of(index) if index else logits
        logits = (logits if logits.element_size() >= 4 else logits.astype("float32")).numpy()
        np.copyto(classes, index, where=logits > best, casting="unsafe")
        np.fmax(best, logits, out=best)
        del logits
    del best
    return paddle.to_tensor(classes.astype(np.int32))


def agrees_on_a_small_image(call: Inference) -> bool:
    """Whether `classes_of` gives stock's result with this call's options. A fork may mix the classes, as softmax does."""
    import paddle

    random = np.random.default_rng(0)
    weights = paddle.to_tensor(random.normal(0, 3, (5, 3, 3, 3)).astype("float32"))
    image = paddle.to_tensor(random.normal(size=(1, 3, 40, 36)).astype("float32"))

    def logits(image: Any) -> Any:
        return paddle.nn.functional.conv2d(image, weights, padding=1)

    small = call.changed(im=image, model=_stand_in(call, lambda image: [logits(image)]))
    small = small.changed(crop_size=(24, 24), stride=(16, 16))
    resized = small.changed(trans_info=[("resize", (51, 43)), ("padding", (37, 35))])
    cases = [(resized, lambda image: Logits(logits(image)))]
    if (cropped := small.changed(trans_info=[("padding", (37, 35))])).only_crops:
        cases.append((cropped, lambda image: Logits(argmax_of(logits(image)), are_classes=True)))
    return all(are_equal(case.run()[0].numpy(), classes_of(case, network).numpy()) for case, network in cases)


def argmax_of(logits: Any) -> Any:
    import paddle

    return paddle.argmax(logits, axis=1, keepdim=True, dtype="int32")


def _stand_in(call: Inference, function: Callable[[Any], list[Any]]) -> object:
    """It has the name of the model's class, by which stock code tells some models apart."""
    return type(type(call.arguments["model"]).__name__, (), {"__call__": staticmethod(function)})()


class _WithoutArgmax:
    """Stands for `paddle` in stock's function, whose argmax of one class would only take time."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._paddle = global_of(stock, "paddle")

    def __getattr__(self, name: str) -> Any:
        return (lambda *args, **kwargs: None) if name == "argmax" else getattr(self._paddle, name)
