"""The command `sample`, which writes samples from an evolved generator."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from neuroevo.cli.options import Force, RunPath, Where
from neuroevo.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


def write_samples(
    run: RunPath,
    out: Annotated[Path, Option(help="The extension selects the format.", metavar="FILE.npy|FILE.csv|FILE.png")],
    count: Annotated[int, Option(help="The number of samples.", metavar="N")] = 64,
    pick: Annotated[str, Option(help="best, knee, smallest, or a generator's id.", metavar="PICK")] = "best",
    where: Where = None,
    seed: Annotated[int | None, Option(help="Default: a random seed.", metavar="S", min=0)] = None,
    force: Force = False,
) -> None:
    """Draw samples from a generator that `neuroevo gan` evolved."""
    from neuroevo.results.files import stage_output_file
    from neuroevo.results.run import Run

    if (suffix := out.suffix.lower()) not in (".npy", ".csv", ".png"):
        raise InputError(f"--out must end in .npy, .csv or .png; got {out.name!r}.")
    opened_run = Run(run)
    with stage_output_file(out, force, opened_run.input_paths) as staged_path:
        generator = opened_run.pick(pick, where)
        if not hasattr(generator, "sample"):
            raise InputError(f"{run} contains no generators. `neuroevo gan` creates them.")
        samples = generator.sample(count, seed)
        if suffix == ".png":
            generator.render_samples(samples).save(staged_path, "png")
        elif suffix == ".csv":
            _write_csv(samples, staged_path)
        else:
            _write_npy(samples, staged_path)
    print(f"Wrote {count:,} samples of generator {generator.id}: {generator.architecture}.", file=sys.stderr)


def _write_csv(samples: np.ndarray | pd.DataFrame, path: Path) -> None:
    import pandas as pd

    from neuroevo.results.formatting import escape_formula

    table = pd.DataFrame(samples if samples.ndim == 2 else samples.reshape(len(samples), -1))
    text_columns = {name: cells.map(escape_formula) for name, cells in table.items() if cells.dtype.kind == "O"}
    with path.open("w", encoding="utf-8", newline="") as file:
        table.assign(**text_columns).rename(columns=escape_formula).to_csv(file, index=False)


def _write_npy(samples: np.ndarray | pd.DataFrame, path: Path) -> None:
    import numpy as np

    if (array := np.asarray(samples)).dtype.kind in "OM":
        raise InputError("An .npy file cannot store these samples' text, dates or missing values. Write a .csv file.")
    with path.open("wb") as file:
        np.save(file, array)
