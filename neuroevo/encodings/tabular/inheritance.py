"""Weight inheritance between tabular networks whose features and widths differ.

Growth preserves the parent's function. Pruning keeps the units that matter most on a sample of training rows, and
replaces each lost feature by its least-squares fit on the child's features.
"""

from typing import cast

import torch
from torch import Tensor, nn

from neuroevo.encodings.layers.blocks import ResidualBlock
from neuroevo.encodings.tabular.input_plan import FeatureKey
from neuroevo.encodings.tabular.modules import InputLayer, TabularNetwork

_RIDGE = 1e-4


@torch.no_grad()
def sort_units_by_importance(network: TabularNetwork, sample_rows: Tensor) -> None:
    """Reorder each layer's units, most important first, without changing the network's function.

    A unit's importance is the variance of its activation times the squared norm of its outgoing weights. Layers that
    are joined by skip connections share one order.
    """
    values, writers = network.inputs(sample_rows), list[nn.Linear]()
    readers: list[tuple[nn.Linear, Tensor]] = []
    for block in network.body:
        linear = _get_linear(block)
        if writers:
            readers.append((linear, block.get_submodule("activation")(values).var(0)))
        values = block(values)
        if readers and not isinstance(block, ResidualBlock):
            importances = torch.stack([variances * reader.weight.square().sum(0) for reader, variances in readers])
            order = importances.sum(0).argsort(descending=True, stable=True)
            for writer in writers:
                writer.weight.copy_(writer.weight[order])
                writer.bias.copy_(writer.bias[order])
            for reader, _ in readers:
                reader.weight.copy_(reader.weight[:, order])
            writers, readers = [], []
        writers.append(linear)


@torch.no_grad()
def convert_body_weights(parent: TabularNetwork, inputs: InputLayer, sample_rows: Tensor) -> dict[str, Tensor]:
    """Return the state dict of the parent's body for the features of `inputs`, and copy the tables that both have."""
    parent_tables = _get_trainable_tables(parent.inputs)
    for key, entries in _get_trainable_tables(inputs).items():
        entries.copy_(parent_tables.get(key, entries))
    parent_indices = {key: index for index, key in enumerate(parent.inputs.keys)}
    linear = _get_linear(parent.body[0])
    padded = nn.functional.pad(linear.weight, (0, 1))
    weight = padded[:, [parent_indices.pop(key, -1) for key in inputs.keys]]
    bias = linear.bias.clone()
    if lost_indices := list(parent_indices.values()):
        lost_columns = {key.column for key in parent_indices}
        substitutes = [index for index, key in enumerate(inputs.keys) if key.column in lost_columns]
        targets = (parent.inputs(sample_rows)[:, lost_indices] @ linear.weight[:, lost_indices].T).double()
        features = inputs(sample_rows)[:, substitutes].double()
        centered = features - features.mean(0)
        gram = centered.T @ centered + _RIDGE * len(features) * torch.eye(len(substitutes))
        coefficients = torch.linalg.solve(gram, centered.T @ targets)
        weight[:, substitutes] += coefficients.T.float()
        bias += (targets - features @ coefficients).mean(0).float()
    return parent.body.state_dict() | {"0.linear.weight": weight, "0.linear.bias": bias}


def _get_linear(block: nn.Module) -> nn.Linear:
    return cast("nn.Linear", block.get_submodule("linear"))


def _get_trainable_tables(inputs: InputLayer) -> dict[FeatureKey, Tensor]:
    tables, start = {}, 0
    for key, size in zip(inputs.keys[len(inputs.keys) - len(inputs.table_sizes) :], inputs.table_sizes, strict=True):
        if start < len(inputs.entries):
            tables[key] = inputs.entries[start : (start := start + size)]
    return tables
