"""Progress on standard error: a live view in a terminal, and periodic log lines elsewhere."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from neuroevo.core.budget import Clock
from neuroevo.core.records import CompletedTrial
from neuroevo.pipeline.run_log import log_to_console, logger
from neuroevo.results.formatting import format_count, format_duration, format_front_table
from neuroevo.results.views import ResultView
from neuroevo.stages.final_training import select_finalists
from neuroevo.storage.run_state import RunState

_MAX_LIVE_ROW_COUNT = 12
_MIN_LOG_INTERVAL, _MAX_LOG_INTERVAL = 5, 300  # Seconds. Within these, the interval is a tenth of the elapsed time.


def estimate_remaining_seconds(state: RunState, now: float) -> float | None:
    """Return the estimated seconds until the first budget is spent, or None if there is no estimate yet."""
    estimates = [state.budget.seconds - now] if state.budget.seconds else []
    if state.budget.evaluations and (
        spent_count := state.evaluation_count or state.completed_count + state.failed_count
    ):
        estimates.append(now * max(state.budget.evaluations - spent_count, 0) / spent_count)
    return min(estimates, default=None)


class ProgressDisplay:
    """Shows a run's progress on standard error. While it is entered, it also prints the logger's messages."""

    def __init__(self, clock: Clock, quiet: bool) -> None:
        self._clock, self._exit_stack = clock, ExitStack()
        self._console = Console(stderr=True, quiet=quiet, force_jupyter=False)
        self._latest: tuple[RunState, ResultView, Sequence[CompletedTrial]] | None = None
        self._last_line_time = -math.inf
        self._live = Live(console=self._console, get_renderable=self._render_view, refresh_per_second=2, transient=True)

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(log_to_console(lambda text: self._console.print(Text(text), soft_wrap=True)))
        if self._console.is_terminal and not self._console.quiet:
            self._exit_stack.enter_context(self._live)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def update_front(self, state: RunState, view: ResultView, front: Sequence[CompletedTrial]) -> None:
        """Record the latest front, and log a progress line if one is due. With a live view it is only in the file."""
        self._latest, now = (state, view, front), self._clock()
        if front and now - self._last_line_time >= min(max(_MIN_LOG_INTERVAL, now / 10), _MAX_LOG_INTERVAL):
            self._last_line_time = now
            (logger.debug if self._live.is_started else logger.info)(self._format_headline(state, view, front))

    def _format_headline(self, state: RunState, view: ResultView, front: Sequence[CompletedTrial]) -> str:
        now = self._clock()
        remaining = estimate_remaining_seconds(state, now)
        parts = [
            f"{format_duration(now)} elapsed" + ("" if remaining is None else f", {format_duration(remaining)} left")
        ]
        failure_text = f", {state.failed_count:,} failed" if state.failed_count else ""
        trial_text = format_count(len(state.completed_trials), "trial")
        parts.append(f"{format_count(state.completed_count, 'candidate')}{failure_text}, {trial_text}")
        if state.evaluation_count:
            parts.append(f"{state.evaluation_count:,} evaluations")
        if front:
            best = min(front, key=lambda model: model.loss)
            parts.append(f"front of {len(front)}, best {view.describe_result(best)}")
        return " | ".join(parts)

    def _render_view(self) -> Group:
        if self._latest is None:
            return Group()
        state, view, front = self._latest
        shown_ids = {model.id for model in select_finalists(front, view.objectives, _MAX_LIVE_ROW_COUNT)}
        shown_models = [model for model in front if model.id in shown_ids]
        rows = view.create_model_rows(
            shown_models, any(model.result.cross_validation_loss is not None for model in shown_models)
        )
        return Group(Text(self._format_headline(state, view, front), style="bold"), format_front_table(rows))
