"""The result view of a GAN run. It is separate from `Generator`, so that reading a front does not import torch."""

from __future__ import annotations

import base64
import io
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from neuroevo.core.errors import InputError
from neuroevo.core.records import CompletedTrial, TrialResult
from neuroevo.results.views import NetworkView, Row

if TYPE_CHECKING:
    from neuroevo.generative.result import Generator

_PREVIEW_IMAGE_COUNT, _PREVIEW_POINT_COUNT = 64, 2500
_PREVIEW_TABLE_SIZE = 12  # The number of rows, and of pixel columns.


class GanView(NetworkView):
    """Generators, with their sample-quality metrics."""

    has_error_interval = False

    def get_extra_trial_values(self, result: TrialResult) -> Row:
        """Return the fraction of generations that each E-GAN mutation won."""
        return {name: fraction for name, fraction in result.metrics.items() if name.startswith("won_")}

    def load_model(self, completed: CompletedTrial) -> Generator:
        from neuroevo.generative.result import Generator

        return Generator(
            completed, self.get_test_scores(completed), self.manifest, self.directory.read_weights(completed.id)
        )

    def get_comparison_identity(self) -> dict[str, object]:
        """Add the data settings, because the digest does not cover the split."""
        return super().get_comparison_identity() | {"splits": self.manifest["settings"]["data"] | {"source": None}}

    def format_usage_command(self, run_path: Path, trial_id: int) -> str:
        extension = "png" if self.manifest["codec"]["kind"] == "images" else "csv"
        return f"neuroevo sample {shlex.quote(str(run_path))} --pick {trial_id} --count 64 --out samples.{extension}"

    def preview_samples(self, completed: CompletedTrial) -> dict[str, object]:
        """Return a generator's samples as a base64 PNG, or as a small table if they cannot be drawn."""
        import numpy as np
        import pandas as pd

        try:
            generator = self.load_model(completed)
        except InputError:  # The run is still in progress, and has deleted this generator's weights.
            return {}
        has_images = len(self.manifest["shape"]) > 1
        samples = generator.sample(_PREVIEW_IMAGE_COUNT if has_images else _PREVIEW_POINT_COUNT, seed=0)
        try:
            generator.render_samples(samples).save(content := io.BytesIO(), "png")
        except InputError:
            rows = np.reshape(samples, (len(samples), -1))[:, :_PREVIEW_TABLE_SIZE] if has_images else samples
            table = pd.DataFrame(rows).head(_PREVIEW_TABLE_SIZE)
            return {"names": list(map(str, table)), "rows": table.map(str).to_numpy().tolist()}
        return {"picture": base64.b64encode(content.getvalue()).decode()}
