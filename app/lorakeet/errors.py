"""Errors that are meant for users. Each message names the cause, and the numbers where there are any."""


class LorakeetError(Exception):
    status = 500
    kind = "server_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class StartupError(LorakeetError):
    """The server cannot start with this model, device or option."""


class InvalidInputError(LorakeetError):
    status = 400
    kind = "invalid_request_error"


class UnauthorizedError(LorakeetError):
    status = 401
    kind = "authentication_error"


class ForbiddenError(LorakeetError):
    status = 403
    kind = "permission_error"


class NotFoundError(LorakeetError):
    status = 404
    kind = "not_found_error"


class ConflictError(LorakeetError):
    status = 409
    kind = "conflict_error"


class TooLargeError(LorakeetError):
    status = 413
    kind = "too_large_error"


class UnavailableError(LorakeetError):
    """The same request may succeed later."""

    status = 503
    kind = "unavailable_error"
