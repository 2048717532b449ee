"""The estimated time of a gradient step on each type of device. The time budget corrects its overall scale."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    """The seconds that each unit of work adds to a step, and the job sizes that follow from them."""

    seconds_per_pack: float  #: The overhead of a pack (MLPs that train as one batched model), whatever its size.
    seconds_per_pack_layer: float
    seconds_per_mlp_layer: float  #: For each layer of each MLP in a pack.
    seconds_per_module: float  #: The overhead of a network that autograd differentiates.
    seconds_per_module_layer: float
    seconds_per_flop: float
    seconds_per_mlp_activation: float  #: For each unit of an MLP in a pack, and each row of the batch.
    seconds_per_module_activation: float  #: For each input or output value of a layer, and each row of the batch.
    seconds_per_weight_update: float
    max_pack_seconds: float  #: Beyond this step time, packing saves little, and long jobs delay the search.
    mlp_proposal_count: int  #: The number of candidates to propose at a time if they can be packed.
    module_proposal_count: int  #: The same for other networks.
    concurrency: float  #: The speedup from running several packs or modules at once; 1 runs each as its own job.


#: By device type.
STEP_COSTS = {
    # One recent x86 core.
    "cpu": StepCosts(
        seconds_per_pack=20e-6,
        seconds_per_pack_layer=18e-6,
        seconds_per_mlp_layer=2e-6,
        seconds_per_module=100e-6,
        seconds_per_module_layer=100e-6,
        seconds_per_flop=1e-11,
        seconds_per_mlp_activation=0.8e-9,
        seconds_per_module_activation=0.85e-9,
        seconds_per_weight_update=2e-9,
        max_pack_seconds=5e-4,
        mlp_proposal_count=24,
        module_proposal_count=1,
        concurrency=1,
    ),
    # CUDA graphs on an H200.
    "cuda": StepCosts(
        seconds_per_pack=50e-6,
        seconds_per_pack_layer=50e-6,
        seconds_per_mlp_layer=2e-8,
        seconds_per_module=100e-6,
        seconds_per_module_layer=80e-6,
        seconds_per_flop=2e-14,
        seconds_per_mlp_activation=1e-11,
        seconds_per_module_activation=1e-11,
        seconds_per_weight_update=3e-11,
        max_pack_seconds=6e-4,
        mlp_proposal_count=96,
        module_proposal_count=12,
        concurrency=3,
    ),
}
