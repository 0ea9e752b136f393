"""The layouts in which PaddleSeg's data sets pair each image with a label image."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Callable, Iterator

from ....errors import MemSafeError
from ....scan.labels import FileQuirk, OwnFormat, Sample, Source
from ....scan.labels.text_lists import label_lines

__all__ = ["name_list", "pair_list", "same_names", "sorted_files"]

_STOPS = "PaddleSeg stops when it comes to this sample."
_CORRECT_THE_LINE = "Restore the file, or correct or remove the sample's line in the list."
_CORRECT_THE_FILES = "Restore the file, or move both the image and its label out of the data set's folders."


def pair_list(root: str, path: str, separator: str | None, mask_layers: int = 1) -> Source:
    """Each line holds the paths of an image and of its label. With no `separator`, any white space parts them."""

    def read(source: Source) -> Iterator[Sample]:
        for number, text in _lines(source):
            paths = text.split(separator)
            if len(paths) == 2:
                mask = os.path.join(root, _with_slashes(root, paths[1]))
                yield Sample(paths[0], number, mask=mask, mask_layers=mask_layers)
                continue
            between = "white space" if separator is None else repr(separator)
            problem = f"PaddleSeg stops, because {text!r:.80} is not two paths with {between} between them"
            advice = "Write the image's path, the separator and the label's path. No path may hold the separator."
            yield Sample(None, number, problem=problem, advice=advice)

    return Source(OwnFormat(read, _CORRECT_THE_LINE, _STOPS), root, path)


def _with_slashes(root: str, name: str) -> str:
    """Backslashes are reported once for the list, through the images' paths. The label is still checked."""
    return name if "\\" not in name or os.path.exists(os.path.join(root, name)) else name.replace("\\", "/")


def name_list(images: str, masks: str, path: str) -> Source:
    """Each line holds a name, which with .jpg is an image and with .png is its label."""

    def read(source: Source) -> Iterator[Sample]:
        for number, name in _lines(source):
            yield Sample(f"{name}.jpg", number, mask=os.path.join(masks, f"{name}.png"))

    return Source(OwnFormat(read, _CORRECT_THE_LINE, _STOPS), images, path)


def _lines(source: Source) -> Iterator[tuple[int, str]]:
    for number, text, _ in label_lines(source.text, source.quirks):
        yield number, text.strip()
    source.quirks.pop(FileQuirk.CARRIAGE_RETURNS, None)  # PaddleSeg reads the file as text


def same_names(images: str, masks: str) -> Source:
    """Every file of a folder is an image, whose label has the same name with .png."""

    def read(source: Source) -> Iterator[Sample]:
        try:
            names = sorted(os.listdir(images))
        except OSError as error:
            raise MemSafeError(f"{images}: {error.strerror}") from None
        return (Sample(name, mask=os.path.join(masks, name.replace(".jpg", ".png"))) for name in names)

    return _folders(read, images)


def sorted_files(images: str, image_ending: str, masks: str, mask_ending: str, depth: int = 0) -> Source:
    """The images and the labels are each sorted, and paired in that order, whatever their names."""

    def stems(folder: str, ending: str) -> list[str]:
        paths = glob.glob(os.path.join(glob.escape(folder), *["*"] * depth, f"*{ending}"))
        return [os.path.relpath(path, folder).removesuffix(ending) for path in sorted(paths)]

    def read(source: Source) -> Iterator[Sample]:
        image_stems, mask_stems = stems(images, image_ending), stems(masks, mask_ending)
        with_image, with_mask = set(image_stems), set(mask_stems)
        for stem in itertools.chain(image_stems, (stem for stem in mask_stems if stem not in with_image)):
            mask = os.path.join(masks, stem + mask_ending)
            if stem in with_image and stem in with_mask:
                yield Sample(stem + image_ending, mask=mask)
                continue
            image = os.path.join(images, stem + image_ending)
            found, missing = (image, mask) if stem in with_image else (mask, image)
            problem = f"{missing} is missing. PaddleSeg pairs the files in order, so later images get the wrong labels"
            yield Sample(None, problem=problem, label_file=found)

    return _folders(read, images)


def _folders(read: Callable[[Source], Iterator[Sample]], images: str) -> Source:
    return Source(OwnFormat(read, _CORRECT_THE_FILES, _STOPS, is_text=False), images)
