"""The errors that reach a user as one message, with no traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the cause and the fix."""


class RunsFailed(Exception):
    """Some runs crashed. The message lists them; their tracebacks are in their folders."""


class Interrupted(BaseException):
    """A signal stopped training, after a checkpoint. Not an Exception, so no retry swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def first_line(error: Exception) -> str:
    """Shortens another library's error to fit in a note."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextmanager
def as_user_error(what: str) -> Iterator[None]:
    """Turns an error in the user's code into one message, with the line that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{what} failed with {type(error).__name__}: {error} ({place.filename}, line "
            f"{place.lineno})."
        ) from error
