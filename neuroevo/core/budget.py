"""A run's budget, its concurrency and its clock."""

import time
from dataclasses import astuple, dataclass, field


@dataclass(frozen=True)
class Budget:
    """The limits of a run, over all its launches. The first to be reached ends it; None is unlimited."""

    seconds: float | None = None
    evaluations: int | None = None
    generations: int | None = None

    def exceeds_budget(self, other: "Budget") -> bool:
        """Return whether this budget raises or removes any limit of `other`."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return any(previous is not None and (limit is None or limit > previous) for limit, previous in pairs)


@dataclass
class Concurrency:
    """The current worker count and job limit. Under a time budget, both change as workers join and leave."""

    worker_count: int = 1
    max_pending_jobs: int = 1  #: The maximum number of jobs that have been asked for and not yet told.


@dataclass
class Clock:
    """A callable that returns the wall time in seconds, summed over a run's launches."""

    start_time: float = field(default_factory=time.monotonic)
    previous_seconds: float = 0.0  #: The seconds that previous launches took.

    def __call__(self) -> float:
        return self.previous_seconds + time.monotonic() - self.start_time
