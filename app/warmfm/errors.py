"""Errors that a user can act on. Their messages are shown to the user."""

_MAX_SUMMARY_CHARACTERS = 400


class WarmfmError(Exception):
    """Shown without a traceback."""


class InvalidInput(WarmfmError):
    """The request or file is invalid, and none of it was stored."""


class NotFound(WarmfmError):
    """No such record, key, job or model."""


class Conflict(WarmfmError):
    """The request is well formed, but conflicts with the stored state."""


class NoCompletedTrialError(WarmfmError):
    """Tuning ended without a scored trial. `trials` lists those that diverged or were pruned."""

    def __init__(self, message: str, trials: list[dict[str, object]]) -> None:
        super().__init__(message)
        self.trials = trials


class Unavailable(WarmfmError):
    """The database or the model is temporarily unavailable. A retry may succeed."""


class ClusterError(WarmfmError):
    """The Ray cluster is unreachable, or cannot run tasks."""


class Overloaded(WarmfmError):
    """A bounded queue is full."""


def summarize_error(error: BaseException) -> str:
    """Return a library's message as one line of bounded length, to quote in one of ours."""
    return " ".join(str(error).split())[:_MAX_SUMMARY_CHARACTERS] or type(error).__name__
