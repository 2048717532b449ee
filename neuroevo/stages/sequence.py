"""Runs a pipeline's stages in order, through the `Stage` protocol alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from neuroevo.core.interfaces import Stage
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial, Job, TrialResult

#: Creates a stage from its input models, the run clock at its start, and the run's objective evaluation count so far.
StageFactory = Callable[[list[CompletedTrial], float, int], Stage]


class StageSequence:
    """The stages of one run. Each is created when the previous one ends, and receives that stage's outputs."""

    def __init__(self, stage_factories: Sequence[StageFactory], goal: ObjectiveSet) -> None:
        self._stage_factories, self._archive = stage_factories, ParetoArchive(goal)
        self.started_stages: list[Stage] = []
        self.stage_inputs: list[list[CompletedTrial]] = []  #: The input models of each started stage.
        self._pending_job_count = self._next_trial_id = self._evaluation_count = 0
        self._start_next_stage(0.0)

    @property
    def front(self) -> list[CompletedTrial]:
        """The Pareto front over the results of all stages."""
        return self._archive.front

    def ask(self, clock: float) -> list[Job]:
        """Return the current stage's next jobs, first advancing past any stage that has ended.

        Stage transitions are not journaled: a replay derives them from the same results.
        """
        while not (jobs := self.started_stages[-1].ask(clock, self._next_trial_id)):
            if self._pending_job_count or len(self.started_stages) == len(self._stage_factories):
                return []
            self._start_next_stage(clock)
        return [replace(job, stage_index=len(self.started_stages) - 1) for job in jobs]

    def record_submission(self, job: Job, clock: float) -> None:
        """Record a submitted job. During a replay, this also starts the stages up to `job.stage`."""
        while len(self.started_stages) <= job.stage_index:
            self._start_next_stage(clock)
        self._pending_job_count += 1
        self._next_trial_id = max(self._next_trial_id, *(trial.id + 1 for trial in job.trials))
        self.started_stages[job.stage_index].record_submission(job)

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Pass a job's results to its stage, and update the front."""
        self._pending_job_count -= 1
        self._evaluation_count += sum(result.evaluation_count for result in results)
        self.started_stages[job.stage_index].tell(job, results)
        self._archive.add_trials(job.get_completed_trials(results))

    def extend_budget(self, clock: float) -> None:
        """Give an extended budget to the first stage that can use it, and discard the later ones so that they rerun."""
        for index, stage in enumerate(self.started_stages):
            if stage.extend_budget(clock):
                del self.started_stages[index + 1 :], self.stage_inputs[index + 1 :]
                return

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the trials whose checkpoints the front or any started stage requires."""
        retained = [*self._archive.retained, *(model for inputs in self.stage_inputs for model in inputs)]
        return {completed.id for completed in retained}.union(
            *(stage.get_required_checkpoints() for stage in self.started_stages)
        )

    def _start_next_stage(self, clock: float) -> None:
        create_stage = self._stage_factories[len(self.started_stages)]
        self.stage_inputs.append(self.started_stages[-1].get_outputs() if self.started_stages else [])
        self.started_stages.append(create_stage(self.stage_inputs[-1], clock, self._evaluation_count))
