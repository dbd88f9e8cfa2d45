"""Progress reporting for nested stages of work."""

from collections.abc import Callable
from dataclasses import dataclass


def _ignore_progress(fraction: float, stage: str) -> None:
    pass


@dataclass(frozen=True)
class Progress:
    """A callback for the completed fraction of one stage, which spans [start, stop] of the job.

    `report` receives the overall fraction and the stage's name. It may raise to cancel the job.
    """

    report: Callable[[float, str], None] = _ignore_progress
    start: float = 0.0
    stop: float = 1.0
    stage: str = ""

    def __call__(self, fraction: float) -> None:
        self.report(self._to_overall_fraction(fraction), self.stage)

    def create_substage(self, start: float, stop: float, stage: str) -> Progress:
        """Return the callback for the fractions [start, stop] of this stage."""
        name = ": ".join(filter(None, (self.stage, stage)))
        return Progress(
            self.report, self._to_overall_fraction(start), self._to_overall_fraction(stop), name
        )

    def _to_overall_fraction(self, fraction: float) -> float:
        return self.start + fraction * (self.stop - self.start)
