"""The answers of `paddlex --serve` to a refusal: 503 while the service is busy, and 422 for an input that cannot fit.

Stock answers 500 to an error of the pipeline, and "Invalid input file" to one that is raised while an upload is read.
"""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from ...errors import BudgetError
from ...runtime import Patch, when_on
from ...terms import Refusal

__all__ = ["PATCHES"]


def _create_app(stock: Callable[..., Any], /, **options: Any) -> Any:
    from starlette.exceptions import HTTPException

    app, context = stock(**options)
    answer_as_stock = app.exception_handlers[HTTPException]

    async def answer(request: object, error: Exception) -> object:
        refused = error if isinstance(error, BudgetError) else error.__cause__
        if isinstance(refused, BudgetError):
            is_busy = refused.refusal is Refusal.BUSY
            status = HTTPStatus.SERVICE_UNAVAILABLE if is_busy else HTTPStatus.UNPROCESSABLE_ENTITY
            error = HTTPException(status.value, str(refused))
        return await answer_as_stock(request, error)

    app.add_exception_handler(HTTPException, answer)
    app.add_exception_handler(BudgetError, answer)
    return app, context


PATCHES = [
    Patch(
        "paddlex.inference.serving.basic_serving._app",
        "create_app",
        "pipeline app_config ...",
        _create_app,
        "the server's answer to a refusal",
        when_on("enable"),
    )
]
