"""The table of built-in components. A variant of an algorithm is an entry with preset settings."""

from importlib import import_module

from neuroevo.core.registry_entry import (
    RegistryEntry,
    create_entry,
    create_local_optimizer_entry,
    create_optimizer_entry,
)

# The only reference from generic code to `methods`. It is by name, like every entry's, since that is a higher layer.
_METHOD_ENTRIES: dict[str, dict[str, RegistryEntry]] = import_module("neuroevo.methods").METHOD_ENTRIES

#: By kind, then by name, in the order of `neuroevo list`.
REGISTRY: dict[str, dict[str, RegistryEntry]] = {
    # `view` reads a stored run, and workers import `preload` while the driver loads the problem. A pipeline gets the
    # last entry whose `first_stages` has its first stage, and whose `source_prefix`, if any, begins its data source.
    "problem": {
        "supervised": create_entry(
            "problems.supervised:SupervisedProblem",
            "Classification or regression.",
            view="neuroevo.results.views:SupervisedView",
            preload="neuroevo.trainers.gradient_loop",
            first_stages=("search", "network"),
        ),
        "module": create_entry(
            "problems.module:ModuleProblem",
            "The weights of a user's module.",
            view="neuroevo.results.views:ModuleView",
            preload="neuroevo.problems.module",
        ),
        "function": create_entry(
            "problems.function:FunctionProblem",
            "A user's function of genes.",
            view="neuroevo.results.views:FunctionView",
            preload="neuroevo.problems.function",
            first_stages=("minimize",),
        ),
        "gan": create_entry(
            "generative.problem:GanProblem",
            "Generators of examples like the data.",
            view="neuroevo.generative.view:GanView",
            preload="neuroevo.generative.evaluator",
            first_stages=("gan",),
        ),
    },
    # Encoding classes.
    "family": {
        "chain": create_entry("encodings.chain:ChainEncoding", "A sequence of layers."),
        "tabular": create_entry("encodings.tabular.encoding:TabularEncoding", "An MLP with genes for its inputs."),
        "template": create_entry(
            "encodings.template:TemplateEncoding", "One chain, with genes for its sizes and settings."
        ),
    },
    # Append new kinds: seeded searches depend on this order.
    "layer": {
        "conv": create_entry("encodings.layers.conv:ConvLayer", "A convolution."),
        "separable": create_entry("encodings.layers.conv:SeparableConvLayer", "A depthwise separable convolution."),
        "pool": create_entry("encodings.layers.pool:PoolLayer", "2x2 max or mean pooling."),
        "residual": create_entry("encodings.layers.residual:ResidualConvLayer", "A residual convolution."),
        "dense": create_entry("encodings.layers.dense:DenseLayer", "A fully connected layer."),
        "skip": create_entry("encodings.layers.residual:ResidualDenseLayer", "A residual fully connected layer."),
    },
    "encoding": {},  # User-defined only: the built-in encodings are TOML files, each of which names a family.
    # Objectives that only some encodings compute. The target lists the name in its `cost_names`.
    "cost": {"inputs": create_entry("encodings.tabular.encoding:TabularEncoding", "The columns that a model reads.")},
    # Functions (module, trainer state, inputs) -> predictive variances, by the state key that their trainer stores.
    "uncertainty": {},
    "objective": {
        "error": create_entry("data.metrics:error", "The misclassified fraction, or the RMSE."),
        "balanced_error": create_entry(
            "data.metrics:balanced_error", "The mean over classes of the misclassified fraction."
        ),
        "log_loss": create_entry(
            "data.metrics:log_loss", "The mean negative logarithm of the true class's probability."
        ),
        "auc_error": create_entry("data.metrics:auc_error", "1 - AUC, each class against the rest."),
        "mae": create_entry("data.metrics:mae", "The mean absolute error of a regression."),
        "error_spread": create_entry(
            "data.metrics:error_spread", "The standard deviation of the error over batches of 100 rows."
        ),
    },
    "strategy": {
        "guided": create_entry(
            "strategies.surrogate.strategy:SurrogateNsga2",
            "NSGA-II, with a Gaussian process that selects the offspring to train.",
        ),
        "guided-trees": create_entry(
            "strategies.surrogate.strategy:SurrogateNsga2", "As guided, with gradient-boosted trees.", surrogate="trees"
        ),
        "nsga2": create_entry("strategies.genetic:Nsga2", "NSGA-II: survival by Pareto rank and crowding."),
        "nsga3": create_entry(
            "strategies.genetic:Nsga3", "NSGA-III: survival by reference directions, for many objectives."
        ),
        "ga": create_entry("strategies.genetic:Ga", "An elitist genetic algorithm for one objective."),
        **_METHOD_ENTRIES["strategy"],
        "map-elites": create_entry(
            "strategies.map_elites:MapElites", "The best in each cell of a grid of descriptors."
        ),
        "annealing": create_entry("strategies.annealing:AnnealingStrategy", "Simulated annealing of one candidate."),
        "random": create_entry("strategies.sampling:RandomSearch", "Independent samples; the baseline."),
    },
    "trainer": {
        "soap": create_entry(
            "trainers.gradient:SoapTrainer", "Annealed AdamW in the eigenbasis of each layer's gradients."
        ),
        "adamw": create_entry("trainers.gradient:AdamWTrainer", "Annealed AdamW."),
        "auto": create_entry("trainers.auto:AutoTrainer", "A method chosen by the size of network and data."),
        "sgd": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "Stochastic gradient descent.", optimizer="SGD", rate=0.1
        ),
        "momentum": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "SGD with momentum.", optimizer="SGD", rate=0.01, momentum=0.9
        ),
        "adagrad": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "Adagrad.", optimizer="Adagrad", rate=0.01
        ),
        "rmsprop": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "RMSprop.", optimizer="RMSprop", rate=0.01
        ),
        "adam": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer",
            "Adam at a constant learning rate.",
            optimizer="Adam",
            rate=0.001,
        ),
        "rprop": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "Resilient back-propagation.", optimizer="Rprop", rate=0.01
        ),
        "l-bfgs": create_local_optimizer_entry(
            "trainers.local.torch_optim:TorchOptimizer", "Limited-memory BFGS.", optimizer="LBFGS", rate=1
        ),
        "adaptive-rate": create_local_optimizer_entry(
            "trainers.local.first_order:AdaptiveRate", "Gradient descent that adapts its learning rate."
        ),
        "sag": create_local_optimizer_entry("trainers.local.first_order:Sag", "Stochastic average gradient."),
        "quickprop": create_local_optimizer_entry(
            "trainers.local.first_order:Quickprop", "A parabola for each weight."
        ),
        "delta-bar-delta": create_local_optimizer_entry(
            "trainers.local.first_order:DeltaBarDelta", "A learning rate for each weight."
        ),
        "cg-fletcher-reeves": create_local_optimizer_entry(
            "trainers.local.line_search:ConjugateGradient",
            "Conjugate gradients, Fletcher-Reeves.",
            rule="fletcher-reeves",
        ),
        "cg-polak-ribiere": create_local_optimizer_entry(
            "trainers.local.line_search:ConjugateGradient", "Conjugate gradients, Polak-Ribiere.", rule="polak-ribiere"
        ),
        "cg-powell-beale": create_local_optimizer_entry(
            "trainers.local.line_search:ConjugateGradient", "Conjugate gradients, Powell-Beale.", rule="powell-beale"
        ),
        "cg-scaled": create_local_optimizer_entry(
            "trainers.local.damped:ScaledConjugateGradient", "Scaled conjugate gradients, without line searches."
        ),
        "newton": create_local_optimizer_entry(
            "trainers.local.line_search:Newton", "Newton's method, for up to 1,000 weights."
        ),
        "bfgs": create_local_optimizer_entry("trainers.local.line_search:Bfgs", "BFGS, for up to 5,000 weights."),
        "levenberg-marquardt": create_local_optimizer_entry(
            "trainers.local.damped:LevenbergMarquardt", "Damped least squares, for up to 5,000 weights."
        ),
    },
    "optimizer": {
        "ga": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm",
            "A genetic algorithm: tournaments, uniform crossover, Gaussian mutation, one elite.",
        ),
        "ga-elitist": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "The best survives, and offspring replace the rest."
        ),
        "ga-generational": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Offspring replace all parents.", scheme="generational"
        ),
        "ga-steady-state": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Two offspring per step replace the worst.", scheme="steady-state"
        ),
        "ga-no-crossover": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Selection and mutation alone.", crossover="none"
        ),
        "binary-coding": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Each weight is 16 bits.", bits=16, mutation_rate=0.002
        ),
        "filter-genes": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Crossover moves whole filters and units.", genes="filters"
        ),
        "real-coding": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Each weight is a float, as in ga."
        ),
        "gaussian-mutation": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Noise of variance 0.001 on every weight, as in ga."
        ),
        "roulette": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Parents in proportion to 1 / loss.", selection="roulette"
        ),
        "two-point-arithmetic": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Parents blend between two cuts.", crossover="two-point-arithmetic"
        ),
        "difference-threshold-mating": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Nearly identical parents do not cross.", mating_threshold=0.01
        ),
        "reverse-mutation": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "A step that does not help is taken backwards.", mutation="reverse"
        ),
        "dead-neuron-removal": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm", "Removes tiny weights and dead units.", remove_dead_below=0.01
        ),
        "ga-reverse": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm",
            "Roulette, difference-threshold mating, two-point arithmetic crossover, reverse mutation.",
            selection="roulette",
            crossover="two-point-arithmetic",
            crossover_rate=0.4,
            mating_threshold=0.01,
            mutation="reverse",
            mutation_rate=0.01,
            sigma=0.3,
        ),
        "deep-ga": create_optimizer_entry(
            "optimizers.genetic:GeneticAlgorithm",
            "Truncation and mutation, with genomes as chains of seeds.",
            population=1000,
            selection="best",
            crossover="none",
            sigma=0.002,
            seed_chains=True,
        ),
        "nsga2": create_optimizer_entry(
            "optimizers.nsga2:WeightNsga2", "Weights and masks, for error against connections or weight norm."
        ),
        "pso": create_optimizer_entry("optimizers.pso:ParticleSwarm", "A particle swarm with constant inertia."),
        "pso-decay": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Inertia falls from 0.9 to 0.4.", inertia="decay", c1=2, c2=2
        ),
        "pso-adaptive": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Better particles have less inertia.", inertia="adaptive"
        ),
        "pso-constriction": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm",
            "Clerc and Kennedy's constriction factor.",
            inertia="constriction",
            c1=2.05,
            c2=2.05,
        ),
        "pso-binary": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Bits that keep or zero each weight.", binary=True, inertia=1.0, c1=2, c2=2
        ),
        "pso-neighbourhood": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Particles follow their neighbours on a ring.", neighbours=1
        ),
        "pso-regeneration": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Converged particles are resampled.", regeneration=0.001
        ),
        "pso-velocity-boost": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Stalled particles get a velocity boost.", boost_after=10
        ),
        "pso-sgd": create_optimizer_entry(
            "optimizers.pso:ParticleSwarm", "Each particle also follows its own gradient.", descent_rate=1e-05
        ),
        "de": create_optimizer_entry("optimizers.de:DifferentialEvolution", "Differential evolution, rand/1/bin."),
        "cma-es": create_optimizer_entry(
            "optimizers.cma_es:CmaEs", "Covariance matrix adaptation, for up to 2,000 weights."
        ),
        "sep-cma-es": create_optimizer_entry(
            "optimizers.cma_es:CmaEs", "CMA-ES with a diagonal matrix.", separable=True
        ),
        "openai-es": create_optimizer_entry("optimizers.es:OpenAiEs", "Mirrored samples, centred ranks and Adam."),
        "low-rank-es": create_optimizer_entry(
            "optimizers.es:OpenAiEs", "OpenAI-ES with perturbations of low rank.", rank=1
        ),
        "pgpe": create_optimizer_entry("optimizers.es:Pgpe", "Parameter-exploring policy gradients."),
        "snes": create_optimizer_entry("optimizers.es:Snes", "Separable natural evolution strategies."),
        "aco-discrete": create_optimizer_entry(
            "optimizers.aco:DiscreteAco", "Ant colony optimization over a grid of weight values."
        ),
        "aco-r": create_optimizer_entry("optimizers.aco:AcoR", "ACO_R: samples around an archive of solutions."),
        "h-aco-r": create_optimizer_entry(
            "optimizers.aco:AcoR", "ACO_R with its means moved down the gradient.", heuristic=0.01
        ),
        "gwo": create_optimizer_entry("optimizers.metaheuristics:Gwo", "The grey wolf optimizer."),
        "woa": create_optimizer_entry("optimizers.metaheuristics:Woa", "The whale optimization algorithm."),
        "mrfo": create_optimizer_entry("optimizers.metaheuristics:Mrfo", "Manta ray foraging optimization."),
        "mgo": create_optimizer_entry("optimizers.metaheuristics:Mgo", "The mountain gazelle optimizer."),
        "rmhc": create_optimizer_entry(
            "optimizers.local_search:SimulatedAnnealing", "Random-mutation hill climbing.", temperature=0
        ),
        "simulated-annealing": create_optimizer_entry(
            "optimizers.local_search:SimulatedAnnealing",
            "Hill climbing that accepts worse moves as the temperature allows.",
        ),
        "random-search": create_optimizer_entry(
            "optimizers.local_search:RandomSampling", "Independent draws; the baseline."
        ),
    },
}
for _kind, _entries in _METHOD_ENTRIES.items():
    REGISTRY[_kind].update(_entries)
