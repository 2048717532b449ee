"""The registry entries of the published methods.

Each method is one module or package here, and generic code reaches it only through these entries. They refer to it by
strings, so loading the registry imports no method.
"""

from functools import partial

from neuroevo.core.registry_entry import RegistryEntry, create_entry, create_local_optimizer_entry

_create_elm_entry = partial(create_entry, "methods.elm.trainer:ElmTrainer")
_create_kalman_entry = partial(create_local_optimizer_entry, factory="neuroevo.methods.kalman.trainer:KalmanTrainer")

#: By kind, then by name. `core.builtins.REGISTRY` describes the kinds.
METHOD_ENTRIES: dict[str, dict[str, RegistryEntry]] = {
    "family": {
        "units": create_entry("methods.evocnn.encoding:EvoCnnEncoding", "EvoCNN's lists of units."),
        "addresses": create_entry("methods.ippso:IppsoEncoding", "IPPSO's slots of two bytes."),
        "phases": create_entry("methods.nsga_net.encoding:NsgaNetEncoding", "NSGA-Net's phases of linked nodes."),
        "graph": create_entry("methods.genetic_cnn:GeneticCnnEncoding", "Graphs of operations."),
        "elm": create_entry("methods.elm.encoding:ElmEncoding", "Extreme learning machines."),
        "pnn": create_entry("methods.pnn.encoding:PnnEncoding", "Probabilistic neural networks."),
        "snn": create_entry("methods.snn.encoding:SnnEncoding", "Time-to-first-spike networks."),
        "lsm": create_entry("methods.lsm.encoding:LsmEncoding", "Liquid state machines."),
        "neat": create_entry("methods.neat.encoding:NeatEncoding", "Minimal networks for NEAT to grow."),
        "federated": create_entry("methods.federated.encoding:FederatedEncoding", "A template with sparsity genes."),
    },
    "cost": {
        "uploaded": create_entry(
            "methods.federated.encoding:FederatedEncoding", "The parameters that a client uploads in one round."
        ),
    },
    "uncertainty": {
        "offsets": create_entry(
            "methods.kalman.uncertainty:compute_predictive_variances", "From samples of a Kalman filter's posterior."
        ),
    },
    "strategy": {
        "slack-ga": create_entry(
            "methods.evocnn.strategy:EvoCnnGa", "EvoCNN's tournaments, in which a smaller network may win."
        ),
        "nsga2-bayes": create_entry(
            "methods.nsga_net.strategy:Nsga2Bayes", "NSGA-II, then samples from a Bayesian network."
        ),
    },
    "trainer": {
        "neat": RegistryEntry(
            "neuroevo.methods.neat.trainer:NeatTrainer",
            "NEAT: evolves topology and weights, with speciation.",
            stages=("evolve",),
        ),
        "ekf": _create_kalman_entry(
            "methods.kalman.filters:Ekf", "The extended Kalman filter, for up to 4,000 weights."
        ),
        "ekf-decoupled": _create_kalman_entry(
            "methods.kalman.filters:Ekf", "As ekf, with a covariance for each unit.", decoupled=True
        ),
        "ukf": _create_kalman_entry(
            "methods.kalman.filters:Ukf", "The unscented Kalman filter, for up to 1,000 weights."
        ),
        "enkf": _create_kalman_entry("methods.kalman.filters:Enkf", "The ensemble Kalman filter."),
        "eki": _create_kalman_entry(
            "methods.kalman.filters:Enkf", "Ensemble Kalman inversion.", batch_size=1024, perturbed=False
        ),
        "rso": create_local_optimizer_entry("methods.rso.optimizer:Rso", "Random search, one weight at a time."),
        "elm": _create_elm_entry("A readout by the pseudo-inverse.", rule="plain"),
        "elm-regularised": _create_elm_entry("A readout by ridge regression."),
        "elm-incremental": _create_elm_entry("A readout that adds one unit at a time.", rule="incremental"),
        "os-elm": _create_elm_entry("A readout by recursive least squares.", rule="online"),
        "os-elm-forgetting": _create_elm_entry("As os-elm, with a forgetting factor.", rule="online", forgetting=0.98),
        "elm-weighted": _create_elm_entry("A readout with balanced class weights.", rule="weighted"),
        "elm-reweighted": _create_elm_entry("A readout refitted with Huber weights.", rule="reweighted"),
        "elm-outlier-robust": _create_elm_entry("A readout of least absolute residuals.", rule="outlier-robust"),
        "elm-swarm": _create_elm_entry("An optimizer tunes the hidden weights too.", optimizer="gwo"),
        "pnn": create_entry("methods.pnn.trainer:PnnTrainer", "Stores training rows."),
        "pnn-evolved": create_entry(
            "methods.pnn.trainer:PnnTrainer", "Stores rows, and an optimizer tunes each input's sigma.", optimizer="pso"
        ),
        "readout": create_entry(
            "methods.lsm.trainer:LsmTrainer", "A liquid state machine's readout, by ridge regression."
        ),
        "federated-sparse": create_entry(
            "methods.federated.trainer:FederatedTrainer", "Federated averaging over simulated clients."
        ),
    },
}
