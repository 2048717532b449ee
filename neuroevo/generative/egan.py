"""E-GAN (Wang, Xu, Yao & Tao 2019): a population of generators evolves against one discriminator.

An individual is a (3, weights) tensor: its weights and Adam's two moments. All individuals are loaded in turn into one
module. Each mutation's loss is a sum over samples, so siblings share their parent's forward pass and the backward pass
through the discriminator.
"""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from neuroevo.core import operators as selection
from neuroevo.generative.config import GanConfig
from neuroevo.kernels.adam import Adam
from neuroevo.kernels.state_dict import StateDict, Stateful, StateKey

BETAS, EPSILON = (0.5, 0.99), 1e-8
_ADAM = Adam(1 - BETAS[0], 1 - BETAS[1])
#: The derivative of each mutation's loss with respect to the logit, from the probability that the sample is real.
_LOSS_DERIVATIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "minimax": lambda probability: -0.5 * probability,
    "heuristic": lambda probability: 0.5 * (probability - 1),
    "least-squares": lambda probability: -2 * probability * (1 - probability) ** 2,
}


class FlatParameters:
    """A module whose trainable parameters are views of one vector, `weights`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters)

    def create_individual(self) -> Tensor:
        """Return a copy of `weights`, stacked with two zero moments."""
        return torch.stack([self.weights, torch.zeros_like(self.weights), torch.zeros_like(self.weights)])

    def compute_gradient(self, output: Tensor, grad_output: Tensor | None = None, retain_graph: bool = False) -> Tensor:
        """Return the gradient of `output` with respect to `weights`."""
        gradients = torch.autograd.grad(output, self.parameters, grad_output, retain_graph=retain_graph)
        return torch.cat([gradient.reshape(-1) for gradient in gradients])


def _update_individuals(individuals: Tensor, gradients: Tensor, learning_rate: float, step: int) -> None:
    weights, first_moment, second_moment = individuals.unbind(-2)
    first_bias, root_bias = _ADAM.compute_bias_corrections(step)
    _ADAM.update_moments(first_moment, second_moment, gradients)
    _ADAM.apply_step(weights, first_moment, second_moment, EPSILON * root_bias, -learning_rate * root_bias / first_bias)


class EGan(Stateful):
    """One island: its parent generators and its discriminator. `sample_real(count)` returns training samples."""

    discriminator_state: Annotated[Tensor, StateKey("judge")]  #: The discriminator's weights and moments.
    discriminator_step_count: Annotated[int, StateKey("critic_steps")]
    #: The mutation that won the last selection. Every parent uses it until the next.
    best_mutation: Annotated[str, StateKey("winner")]
    parents: Annotated[Tensor, StateKey("parents")]  #: Best first.
    generator_step_count: Annotated[int, StateKey("steps")]

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        sample_real: Callable[[int], Tensor],
        config: GanConfig,
        rng: np.random.Generator,
        use_bfloat16: bool = False,
    ) -> None:
        self.generator, self.discriminator = FlatParameters(generator), FlatParameters(discriminator)
        self._sample_real, self.config, self.rng = sample_real, config, rng
        self.parents = self.generator.create_individual().repeat(config.parents, 1, 1)
        self.discriminator_state = self.discriminator.create_individual()
        self.generator_step_count = self.discriminator_step_count = 0
        # Individuals share the module's parameters, so a cached cast could belong to another individual.
        self._autocast = torch.autocast(
            self.discriminator_state.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False
        )
        self.best_mutation = config.mutations[0]

    def load_discriminator_state(self, state: StateDict) -> None:
        """Load `state` except for its generators, whose architecture may differ from this island's."""
        self.load_state_dict(state | {"parents": self.parents, "steps": self.generator_step_count})

    def train_discriminator(self, learning_rate: float, penalty_weight: float) -> None:
        """Take one discriminator step.

        `penalty_weight` scales the squared input gradient at real and fake samples (Mescheder et al. 2018).
        """
        batch_size, penalty_interval = self.config.batch, self.config.penalise_every
        self.discriminator_step_count += 1
        with torch.no_grad():
            fakes = [self._generate_samples(parent, -(-batch_size // len(self.parents))) for parent in self.parents]
        is_penalized = penalty_weight > 0 and self.discriminator_step_count % penalty_interval == 0
        inputs = torch.cat([self._sample_real(batch_size), *fakes]).requires_grad_(is_penalized)
        self.discriminator.weights.copy_(self.discriminator_state[0])
        logits = self._run_network(self.discriminator, inputs)
        loss = softplus(-logits[:batch_size]).mean() + softplus(logits[batch_size:]).mean()
        if is_penalized:
            input_gradients = torch.autograd.grad(logits.sum(), inputs, create_graph=True)[0]
            loss = loss + penalty_weight * penalty_interval * input_gradients.square().sum() / len(inputs)
        _update_individuals(
            self.discriminator_state,
            self.discriminator.compute_gradient(loss),
            learning_rate,
            self.discriminator_step_count,
        )
        self.discriminator.weights.copy_(self.discriminator_state[0])

    def evolve_generators(self, learning_rate: float) -> None:
        """Take one generator step. Every `select_every` steps, try each mutation and keep the fittest children."""
        is_selection_step = len(self.config.mutations) > 1 and self.generator_step_count % self.config.select_every == 0
        mutations = self.config.mutations if is_selection_step else [self.best_mutation]
        self.generator_step_count += 1
        gradients = torch.cat([self._compute_mutation_gradients(parent, mutations) for parent in self.parents])
        children = self.parents.repeat_interleave(len(mutations), dim=0) if is_selection_step else self.parents
        _update_individuals(children, gradients, learning_rate, self.generator_step_count)
        if is_selection_step:
            survivors = self._select_survivors(self._compute_fitness(children))
            self.parents, self.best_mutation = children[survivors], mutations[survivors[0] % len(mutations)]

    def _compute_fitness(self, children: Tensor) -> np.ndarray:
        """Return each child's quality and diversity. All get the same noise, so sampling does not decide the rank."""
        sample_count, device = self.config.fitness_samples, children.device
        real_logits = self._run_network(self.discriminator, self._sample_real(sample_count))
        real_gradient = self.discriminator.compute_gradient(softplus(-real_logits).mean())
        scores = []
        for child in children:
            with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                fakes = self._generate_samples(child, sample_count)
            logits = self._run_network(self.discriminator, fakes)
            probabilities = logits.detach().sigmoid()
            fake_gradient = self.discriminator.compute_gradient(logits, probabilities / sample_count)
            scores += [probabilities.mean(), -(real_gradient + fake_gradient).norm().log()]
        return torch.stack(scores).view(-1, 2).nan_to_num(-1e9, 1e9, -1e9).cpu().numpy()

    def _select_survivors(self, fitness: np.ndarray) -> list[int]:
        if self.config.selection == "sum":
            return selection.select_best(-(fitness @ [1, self.config.gamma])[:, None], self.config.parents)
        keys = selection.select_by_rank_and_crowding(-fitness, np.zeros(len(fitness)), self.config.parents, self.rng)
        return sorted(keys, key=keys.__getitem__)

    def _generate_samples(self, individual: Tensor, sample_count: int) -> Tensor:
        self.generator.weights.copy_(individual[0])
        return self._run_network(self.generator, sample_count)

    def _run_network(self, network: FlatParameters, argument: Tensor | int) -> Tensor:
        with self._autocast:
            return network.module(argument).to(self.discriminator_state.dtype)

    def _compute_mutation_gradients(self, parent: Tensor, mutations: Sequence[str]) -> Tensor:
        fakes = self._generate_samples(parent, self.config.batch)
        logits = self._run_network(self.discriminator, inputs := fakes.detach().requires_grad_())
        input_gradients = torch.autograd.grad(logits.sum(), inputs)[0] / len(fakes)
        probabilities = logits.detach().sigmoid().view(-1, *[1] * (fakes.ndim - 1))
        grad_outputs = (_LOSS_DERIVATIVES[name](probabilities) * input_gradients for name in mutations)
        return torch.stack([self.generator.compute_gradient(fakes, grad, retain_graph=True) for grad in grad_outputs])
