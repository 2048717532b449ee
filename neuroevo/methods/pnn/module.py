"""The torch module of a probabilistic neural network."""

import torch
from torch import Tensor, nn

from neuroevo.core.records import Genome

_BLOCK_ROW_COUNT = 1024


class PnnModule(nn.Module):
    """Averages the targets of stored rows, weighted by a Gaussian kernel of their distance (Specht 1990).

    `rows` holds the stored inputs, and `answers` their class indices or regression targets.
    """

    def __init__(
        self, row_count: int, input_count: int, output_count: int, is_classifier: bool, genome: Genome
    ) -> None:
        super().__init__()
        self.outputs, self.classifies, self.unit_length = output_count, is_classifier, genome["unit_length"]
        self.rows = nn.Parameter(torch.zeros(row_count, input_count), requires_grad=False)
        self.answers = nn.Parameter(torch.zeros(row_count, 1 if is_classifier else output_count), requires_grad=False)
        # The gene is relative to the norm of a typical row, so that its meaning does not depend on input_count.
        typical_norm = 1 if self.unit_length else input_count**0.5
        self.log_sigma = nn.Parameter(torch.full((input_count,), genome["sigma"] * typical_norm).log())

    def forward(self, inputs: Tensor, excluded_indices: Tensor | None = None) -> Tensor:
        """Return class log-probabilities or regression estimates.

        For leave-one-out evaluation, `excluded_indices` gives the stored row to ignore for each input, or -1.
        """
        queries, rows = self._scale_rows(inputs.flatten(1)), self._scale_rows(self.rows)
        classes = torch.arange(self.outputs, dtype=rows.dtype, device=rows.device)
        targets = (self.answers == classes).to(rows.dtype) if self.classifies else self.answers
        targets = torch.cat([targets, torch.ones_like(self.answers[:, :1])], 1)  # The ones sum the kernel weights.
        row_terms, block_maxima, block_sums = rows.square().sum(1) / -2, [], []
        for start in range(0, len(rows), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            # This omits the query's squared norm, which is the same for all stored rows.
            log_weights = torch.addmm(row_terms[block], queries, rows[block].T)
            if excluded_indices is not None:
                query_indices = ((excluded_indices >= start) & (excluded_indices < block.stop)).nonzero()[:, 0]
                log_weights[query_indices, excluded_indices[query_indices] - start] = -1e30
            block_maxima.append(maximum := log_weights.amax(1, keepdim=True))
            block_sums.append((log_weights - maximum).clamp(min=-80).exp() @ targets[block])
        sums = (torch.stack(block_maxima).softmax(0) * torch.stack(block_sums)).sum(0)
        means = sums[:, :-1] / sums[:, -1:]
        return means.clamp(min=1e-30).log() if self.classifies else means

    def _scale_rows(self, rows: Tensor) -> Tensor:
        return (nn.functional.normalize(rows) if self.unit_length else rows) * (-self.log_sigma).exp()
