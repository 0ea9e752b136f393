"""How often a label file's encoding is told rightly, refused by `mend`, or misread.

The words come from the translations that a Linux system has installed. An argument sets the random seed.
"""

import gettext
import json
import random
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import chardet

from benchmarks.common import finish
from paddle_memsafe.text import guess_encoding

LOCALES = Path("/usr/share/locale")
DOUBLE_BYTE = {"zh_CN": ["gbk"] * 3, "zh_TW": ["big5"], "ja": ["cp932", "euc_jp"], "ko": ["cp949"]}
CODE_PAGES = {
    "th": ["cp874"],
    "ar": ["cp1256"],
    "he": ["cp1255"],
    "ru": ["cp1251", "koi8_r"],
    "el": ["cp1253"],
    "tr": ["cp1254"],
    "pl": ["cp1250"],
    "de": ["cp1252"],
    "fr": ["cp1252"],
    "lt": ["cp1257"],
}
OUTCOMES = ["read rightly", "refused, right guess", "refused, wrong guess", "misread"]


def phrases_in(language):
    messages = []
    for path in sorted((LOCALES / language).glob("LC_MESSAGES/*.mo")):
        with path.open("rb") as file, suppress(OSError, ValueError, LookupError):
            messages += gettext.GNUTranslations(file)._catalog.values()
    parts = (part.strip() for text in messages for part in re.split(r"[^\w \u0e00-\u0e7f]+|[0-9_]", text))
    return sorted({part for part in parts if not part.isascii() and 1 < len(part) < 25})


def label_files(phrases, rng):
    """The same phrases as recognition labels, as detection labels, and as the last part of a COCO file."""

    def box():
        return [[rng.randrange(999), rng.randrange(999)] for _ in range(4)]

    yield "".join(f"img/word_{index}.jpg\t{text}\n" for index, text in enumerate(phrases))
    boxes = (json.dumps([{"transcription": text, "points": box()}], ensure_ascii=False) for text in phrases)
    yield "".join(f"img/{index}.jpg\t{label}\n" for index, label in enumerate(boxes))
    annotations = [{"id": index, "segmentation": box()} for index in range(9 * len(phrases))]
    yield json.dumps(
        {"annotations": annotations, "categories": [{"name": text} for text in phrases]}, ensure_ascii=False
    )


def outcome(text, encoding):
    data = text.encode(encoding)
    found = guess_encoding([data])
    is_right = bool(found) and data.decode(found.name, "replace").removeprefix("\ufeff") == text
    if found and found.sure:
        return "read rightly" if is_right else "misread"
    return "refused, right guess" if is_right else "refused, wrong guess"


def main():
    rng, counts = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0), defaultdict(Counter)
    for language, legacy in {**DOUBLE_BYTE, **CODE_PAGES}.items():
        known = phrases_in(language)
        if not known:
            sys.exit(f"{LOCALES} has no translations into {language}")
        kind = "GBK, Big5, Japanese, Korean" if language in DOUBLE_BYTE else "One-byte code pages"
        cases = [(kind, encoding) for encoding in legacy] + [
            ("UTF-8", "utf-8"),
            ("UTF with a byte order mark", rng.choice(["utf-8-sig", "utf-16", "utf-32"])),
            ("UTF-16 with none", rng.choice(["utf-16-le", "utf-16-be"])),
        ]
        for row, encoding in cases:
            usable = [text for text in known if text.encode(encoding, "ignore").decode(encoding) == text]
            for lines in (1, 2, 5, 20, 200):
                for text in label_files(rng.choices(usable, k=lines), rng):
                    counts[row][outcome(text, encoding)] += 1
    rows = [(row, *(count[name] for name in OUTCOMES)) for row, count in counts.items()]
    finish([f"chardet {chardet.__version__}", *OUTCOMES], rows, not any(count["misread"] for count in counts.values()))


if __name__ == "__main__":
    main()
