"""A reference implementation of the E-GAN paper's generation, which copies generator and optimizer for each child."""

import copy

import torch
from torch.nn.functional import softplus

MUTATION_LOSSES = {
    "minimax": lambda logit: -0.5 * softplus(logit),
    "heuristic": lambda logit: 0.5 * softplus(-logit),
    "least-squares": lambda logit: (logit.sigmoid() - 1) ** 2,
}


def evolve_reference_generator(generator, optimizer, discriminator, sample_real, config):
    """Return the fittest child, its optimizer and its mutation. All children use the same noise and real samples."""
    children, rng_state = [], torch.get_rng_state()
    for mutation in config.mutations:
        torch.set_rng_state(rng_state)
        child, child_optimizer = copy.deepcopy((generator, optimizer))
        child_optimizer.zero_grad()
        MUTATION_LOSSES[mutation](discriminator(child(config.batch))).mean().backward()
        child_optimizer.step()
        real_logits = discriminator(sample_real(config.fitness_samples))
        with torch.no_grad():
            fake_samples = child(config.fitness_samples)
        fake_logits = discriminator(fake_samples)
        discriminator_loss = softplus(-real_logits).mean() + softplus(fake_logits).mean()
        gradients = torch.autograd.grad(discriminator_loss, discriminator.parameters())
        diversity = -torch.cat([gradient.flatten() for gradient in gradients]).norm().log()
        fitness = fake_logits.sigmoid().mean().item() + config.gamma * diversity.item()
        children.append((fitness, child, child_optimizer, mutation))
    return max(children, key=lambda entry: entry[0])[1:]
