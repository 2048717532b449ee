"""Federated averaging of a sparse network. All clients are simulated at once, as one batch of networks."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from neuroevo.kernels.losses import compute_loss
from neuroevo.methods.federated.config import FederatedConfig
from neuroevo.methods.federated.encoding import count_dropped_links, count_links
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest


def run_federated_averaging(config: FederatedConfig, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
    """Sparsify the request's module and train it in place. The deadline is checked after each round."""
    assert isinstance(evaluator, SupervisedEvaluator)
    [module], [genome] = request.modules, request.genomes
    client_rows = partition_rows(
        evaluator.training_targets, min(config.clients, evaluator.task.row_count // 2), config.iid
    )
    masks = sparsify_dense_layers(module, genome["genes"]["eps"])

    def load_batch(rows: Tensor) -> tuple[Tensor, Tensor]:
        return evaluator.get_inputs("train").get_batch(rows.flatten()).unflatten(
            0, rows.shape
        ), evaluator.training_targets[rows]

    for _ in range(config.rounds):
        epochs = (
            client_rows.gather(1, torch.rand(client_rows.shape, device=evaluator.device).argsort(1))
            for _ in range(config.local_epochs)
        )
        batches = [rows for shuffled_rows in epochs for rows in shuffled_rows.split(genome["batch"], dim=1)]
        run_round(
            module, masks, batches, load_batch, evaluator.task.loss_names[0], genome["rate"], genome["genes"]["xi"]
        )
        if time.monotonic() >= request.budget_tracker.deadline:
            break


def partition_rows(targets: Tensor, client_count: int, iid: bool) -> Tensor:
    """Return row indices with the shape (client, row). Each client gets two equal shards; the remainder is unused."""
    shard_count = 2 * client_count
    rows = torch.randperm(len(targets), device=targets.device)[: len(targets) // shard_count * shard_count]
    rows = rows if iid else rows[targets.view(len(targets), -1)[rows, 0].argsort(stable=True)]
    return rows.view(shard_count, -1)[torch.randperm(shard_count, device=targets.device)].view(client_count, -1)


@torch.no_grad()
def sparsify_dense_layers(module: nn.Module, eps: float) -> dict[str, Tensor]:
    """Zero all but a random subset of each dense layer's weights, and return the masks by parameter name.

    The remaining weights are scaled up to preserve the variance of the pre-activations.
    """
    masks = {}
    for name, weights in module.named_parameters():
        if weights.ndim == 2:
            link_count = count_links(eps, *weights.shape)
            is_linked = torch.randperm(weights.numel(), device=weights.device) < link_count
            masks[name] = is_linked.view_as(weights).to(weights)
            weights.mul_(masks[name] * (weights.numel() / link_count) ** 0.5)
    return masks


@torch.no_grad()
def run_round(
    module: nn.Module,
    masks: dict[str, Tensor],
    batches: list[Tensor],
    load_batch: Callable[[Tensor], tuple[Tensor, Tensor]],
    loss_name: str,
    learning_rate: float,
    xi: float,
) -> None:
    """Run one communication round, in which `module` is the server's network.

    Each client runs SGD from the server's weights and zeroes the smallest fraction `xi` of each masked layer. The
    server takes the mean. Each of `batches` holds row indices with the shape (client, row).
    """

    def compute_client_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return compute_loss(loss_name, torch.func.functional_call(module, weights, x), y)

    server_weights, client_count = dict(module.eval().named_parameters()), len(batches[0])
    client_weights = {name: value.expand(client_count, *value.shape).clone() for name, value in server_weights.items()}
    compute_gradients = torch.func.vmap(torch.func.grad(compute_client_loss))
    for rows in batches:
        for name, gradient in compute_gradients(client_weights, *load_batch(rows)).items():
            client_weights[name].sub_(gradient.mul_(masks[name]) if name in masks else gradient, alpha=learning_rate)
    for name, weights in client_weights.items():
        if name in masks:
            link_indices = masks[name].flatten().nonzero()[:, 0]
            if dropped_count := count_dropped_links(xi, len(link_indices)):
                magnitudes = weights.flatten(1)[:, link_indices].abs()
                smallest_indices = magnitudes.topk(dropped_count, largest=False, sorted=False).indices
                weights.flatten(1).scatter_(1, link_indices[smallest_indices], 0)
        server_weights[name].copy_(weights.mean(0))
