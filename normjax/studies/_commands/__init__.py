"""`normjax train` and `normjax compare`. Their `--help` works without the extra."""

import io
import sys
from collections.abc import Callable

import jax

from normjax.studies._errors import StudyError
from normjax.studies._extra import MissingExtra

_USE_LESS = "use a smaller model, batch or data set"


def exit_status(work: Callable[[], int]) -> int:
    """Returns what `work` does, or prints a message and returns 2 if the user can mend a fault."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show "±".
    try:
        return work()
    except BrokenPipeError:
        raise
    except (StudyError, MissingExtra, OSError) as error:
        message = str(error)
    except MemoryError as error:
        message = f"Out of memory: {_USE_LESS}. {error}"
    except jax.errors.JaxRuntimeError as error:
        # XLA reports a lack of memory under more than one error code, so the advice goes with all.
        message = f"XLA could not run the model: {error}\nIf it lacks memory, {_USE_LESS}."
    print(f"error: {message}", file=sys.stderr)
    return 2
