"""The sizes of a PDF's pages. Nothing is rendered."""

from __future__ import annotations

import os

from ...errors import MemSafeError

__all__ = ["page_sizes"]


def page_sizes(path: str) -> list[tuple[float, float]]:
    """Height and width in points, after each page's rotation. Raises MemSafeError with the reason for a bad file."""
    import pypdfium2  # slow to import, and most scans meet no PDF

    if not os.path.isfile(path):
        raise MemSafeError("it is not a file")
    try:
        with open(path, "rb") as file:
            document = pypdfium2.PdfDocument(file)
            try:
                return [document.get_page_size(index)[::-1] for index in range(len(document))]
            finally:
                document.close()
    except OSError as error:
        raise MemSafeError(error.strerror) from None
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower():
            raise MemSafeError("it is encrypted, and needs a password") from None
        raise MemSafeError("it is damaged, has no pages, or is not a PDF") from None
