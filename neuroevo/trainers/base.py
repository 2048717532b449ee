"""The configuration that every trainer is constructed with, and the defaults of single-network trainers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from neuroevo.core.records import Genome


@dataclass(frozen=True)
class TrainerConfig:
    """The first argument of every registered trainer's constructor, `(config, encoding, task_info)`."""

    name: str  #: The registry name, for error messages.
    settings: Mapping[str, object] = field(default_factory=dict)  #: The entry's preset and the user's, not validated.
    #: The entry's resolved target. An adapter runs it: an optimizer class, or a user's training function.
    target: object = None


class BaseTrainer:
    """The `JobPlanner` defaults of a trainer that takes one network per job."""

    proposal_batch_size, is_one_shot = 1, False
    default_steps = 1

    def group_genomes(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return one group for each genome."""
        return [[index] for index in range(len(genomes))]

    def get_default_step_count(self, genome: Genome) -> int:
        """Return `default_steps`, whatever the genome."""
        return self.default_steps

    def check_genome(self, genome: Genome) -> str | None:
        """Return None, since every genome is supported."""
        return None
