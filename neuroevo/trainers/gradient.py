"""The job planning of gradient trainers: step costs, and which MLPs train together as a pack.

The driver imports this module, so it imports no torch. `gradient_loop` has the training itself.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.data.task import SupervisedTask
from neuroevo.encodings.chain import ChainEncoding
from neuroevo.encodings.chain_config import TRAINING_DEFAULTS
from neuroevo.encodings.dag import DagEncoding
from neuroevo.encodings.layers.base import LayerSpec
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.kernels.training.cost_model import STEP_COSTS
from neuroevo.kernels.training.padding import get_padded_widths
from neuroevo.trainers.base import TrainerConfig
from neuroevo.trainers.interfaces import TaskInfo

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest


class AdamWTrainer:
    """Trains networks with AdamW and a learning-rate schedule, and estimates the cost of its steps."""

    is_one_shot = False
    max_precondition_dim = 0  #: The largest matrix dimension that is preconditioned; 0 gives AdamW.

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        name = config.name
        if required_trainer := getattr(encoding, "trainer", None):
            raise InputError(f"{name} cannot train this encoding's networks. Use {required_trainer}.")
        if config.settings:
            setting = next(iter(config.settings))
            raise InputError(f"{name} has no setting {setting!r}; training hyperparameters are genes of the network.")
        if not isinstance(task_info, SupervisedTask):
            raise InputError(f"{name} trains neuroevo's own networks. For your module, use adam, l-bfgs or auto.")
        self.encoding, self.task = encoding, task_info
        self.row_count, self._is_tabular = task_info.row_count, len(task_info.input_shape) == 1
        self.costs = STEP_COSTS["cpu"]

    def plan_for_device(self, device_type: str) -> None:
        """Group and estimate jobs for workers that all have this type of device."""
        self.costs = STEP_COSTS[device_type if self.can_capture else "cpu"]

    @property
    def can_capture(self) -> bool:
        """Whether steps may run as a CUDA graph, which would freeze a user's Python branches and random draws."""
        return isinstance(self.encoding, ChainEncoding | DagEncoding)

    @property
    def proposal_batch_size(self) -> int:
        """The number of candidates to propose at a time, so that packs can be filled."""
        is_mlp = self._is_tabular and isinstance(self.encoding, ChainEncoding) and self.encoding.supports_packing
        return self.costs.mlp_proposal_count if is_mlp else self.costs.module_proposal_count

    def get_training_genes(self, genome: Genome) -> Genome:
        """Return `genome`, with defaults for the training hyperparameters that it lacks."""
        return {**TRAINING_DEFAULTS, **genome}

    def get_batch_size(self, genome: Genome) -> int:
        """Return the `batch` gene, limited to the number of training rows."""
        return min(self.get_training_genes(genome)["batch"], self.row_count)

    def check_genome(self, genome: Genome) -> str | None:
        """Return None, since every genome is supported."""
        return None

    def get_default_step_count(self, genome: Genome) -> int:
        """Return the number of steps for a stage that sets none."""
        return 3000

    def is_packable(self, genome: Genome) -> bool:
        """Return whether the network is an MLP that `BatchedMlp` can train together with others."""
        if not isinstance(self.encoding, ChainEncoding):
            return False
        specs = self.encoding.get_layer_specs(genome)
        has_packable_layers = all(spec.is_packable for spec in specs)
        return has_packable_layers and not specs[0].layer.is_residual and genome["augment"] == "none"

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated duration of one step of a job, whose groups may run concurrently."""
        groups = [[genomes[index] for index in indices] for indices in self.split_job(genomes)]
        seconds = list(map(self._estimate_group_seconds, groups))
        return max(*seconds, sum(seconds) / self.costs.concurrency)

    def group_genomes(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return the indices of each job."""
        return [list(range(len(genomes)))] if self.costs.concurrency > 1 and genomes else self._group_by_cost(genomes)

    def split_job(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return the indices of each pack or single module in one job."""
        if len(genomes) == 1:
            return [[0]]
        if self.costs.concurrency > 1:
            return self._group_by_cost(genomes)
        groups = defaultdict[object, list[int]](list)  # More than one only if the job was planned for a GPU.
        for index, genome in enumerate(genomes):
            groups[self._get_pack_key(genome) if self.is_packable(genome) else index].append(index)
        return list(groups.values())

    def _get_pack_key(self, genome: Genome) -> tuple[int, bool, str | None]:
        """Return what the MLPs of one pack must share: the batch size, whether they have hidden layers, and labels."""
        return self.get_batch_size(genome), len(self.encoding.get_layer_specs(genome)) > 1, genome.get("labels")

    def _estimate_group_seconds(self, genomes: Sequence[Genome]) -> float:
        batch_size = self.get_batch_size(genomes[0])
        network_specs = [self.encoding.get_layer_specs(genome) for genome in genomes]
        if self.is_packable(genomes[0]):
            return self._estimate_pack_seconds(network_specs, batch_size)
        layer_seconds = sum(self._estimate_layer_seconds(spec, batch_size) for spec in network_specs[0])
        return self.costs.seconds_per_module + layer_seconds

    def _group_by_cost(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Add each MLP, slowest first, to the pack where it adds the least time, or to a new pack if that is faster."""
        network_specs = {
            index: self.encoding.get_layer_specs(genome)
            for index, genome in enumerate(genomes)
            if self.is_packable(genome)
        }
        pack_keys = {index: self._get_pack_key(genomes[index]) for index in network_specs}

        def estimate_seconds(pack: list[int]) -> float:
            return self._estimate_pack_seconds([network_specs[index] for index in pack], pack_keys[pack[0]][0])

        packs: list[list[int]] = []
        for index in sorted(network_specs, key=lambda index: estimate_seconds([index]), reverse=True):
            merged_costs = [
                (estimate_seconds([*pack, index]), pack) for pack in packs if pack_keys[pack[0]] == pack_keys[index]
            ]
            added_costs = [
                (seconds - estimate_seconds(pack), pack)
                for seconds, pack in merged_costs
                if seconds <= self.costs.max_pack_seconds
            ]
            added_seconds, pack = min(added_costs, default=(math.inf, []))
            if added_seconds < estimate_seconds([index]):
                pack.append(index)
            else:
                packs.append([index])
        return packs + [[index] for index in range(len(genomes)) if index not in network_specs]

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Train the modules of `request`, and return the best checkpoint of each."""
        from neuroevo.trainers.gradient_loop import run_gradient_training

        return run_gradient_training(self, evaluator, request)

    def _estimate_pack_seconds(self, network_specs: Sequence[Sequence[LayerSpec]], batch_size: int) -> float:
        hidden_widths = get_padded_widths([[spec.output_shape[0] for spec in specs[:-1]] for specs in network_specs])
        widths = [max(specs[0].flat_input_size for specs in network_specs), *hidden_widths, self.encoding.outputs]
        encodes_inputs = isinstance(self.encoding, TabularEncoding)
        mlp_seconds = encodes_inputs * widths[0] * batch_size * 2 * self.costs.seconds_per_mlp_activation + sum(
            self.costs.seconds_per_mlp_layer
            + batch_size * fan_out * (6 * fan_in * self.costs.seconds_per_flop + self.costs.seconds_per_mlp_activation)
            + self._estimate_update_seconds(fan_out, fan_in)
            for fan_in, fan_out in itertools.pairwise(widths)
        )
        return (
            self.costs.seconds_per_pack
            + self.costs.seconds_per_pack_layer * (len(widths) - 1 + 2 * encodes_inputs)
            + len(network_specs) * mlp_seconds
        )

    def _estimate_layer_seconds(self, spec: LayerSpec, batch_size: int) -> float:
        value_count = math.prod(spec.input_shape) + math.prod(spec.output_shape)
        update_seconds = self._estimate_update_seconds(spec.output_shape[0], spec.weight_count // spec.output_shape[0])
        costs = self.costs
        row_seconds = spec.flop_count * costs.seconds_per_flop + value_count * costs.seconds_per_module_activation
        return costs.seconds_per_module_layer + batch_size * row_seconds + update_seconds

    def _estimate_update_seconds(self, fan_out: int, fan_in: int) -> float:
        preconditioned_dims = [dim for dim in (fan_out, fan_in) if dim <= self.max_precondition_dim]
        return (
            fan_out * fan_in * self.costs.seconds_per_weight_update
            + sum(5 * fan_out * fan_in * dim + dim**3 / 3 for dim in preconditioned_dims) * self.costs.seconds_per_flop
        )


class SoapTrainer(AdamWTrainer):
    """Trains networks with SOAP, which preconditions each matrix dimension up to a maximum size."""

    max_precondition_dim = 320
