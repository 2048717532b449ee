"""Builds a search's jobs. A job is a pack: a group of trials that train together on one worker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from neuroevo.core.interfaces import JobPlanner
from neuroevo.core.records import CompletedTrial, Genome, Job, Purpose, Trial
from neuroevo.stages.refinement import create_continuation


@dataclass(frozen=True)
class JobFactory:
    """Groups trials into packs as the trainer recommends, and attaches its step time estimate to each job."""

    trainer: JobPlanner
    use_packing: bool  #: If false, every trial is a job of its own.

    def group_genomes(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return the packs as lists of indices into `genomes`."""
        return self.trainer.group_genomes(genomes) if self.use_packing else [[index] for index in range(len(genomes))]

    def group_trials(self, completed_trials: Sequence[CompletedTrial]) -> list[list[CompletedTrial]]:
        """Return `completed_trials` partitioned into packs for further training."""
        packs = self.group_genomes([completed.trial.genome for completed in completed_trials])
        return [[completed_trials[index] for index in pack] for pack in packs]

    def estimate_step_seconds(self, pack: Sequence[CompletedTrial]) -> float:
        """Return the seconds of one training step of `pack` on the reference core."""
        return self.trainer.estimate_step_seconds([completed.trial.genome for completed in pack])

    def create_job(self, trials: Sequence[Trial], step_count: int | None, deadline: float | None) -> Job:
        """Return a job that trains `trials` for `step_count` steps or until `deadline`, whichever comes first."""
        return Job(
            tuple(trials), step_count, self.trainer.estimate_step_seconds([trial.genome for trial in trials]), deadline
        )


def create_continuations(
    pack: Sequence[CompletedTrial], trial_ids: Iterator[int], purpose: Purpose, rung: int | None = None
) -> list[Trial]:
    """Return trials that warm-start from those in `pack`. Each keeps its rung unless `rung` is given."""
    return [
        create_continuation(completed, purpose, id=next(trial_ids), rung=rung or completed.trial.rung)
        for completed in pack
    ]
