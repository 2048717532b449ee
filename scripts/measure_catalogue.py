#!/usr/bin/env python3
"""Fill the last column of docs/catalogue.md, by running each row's command in this process, on one thread.

Usage: measure_catalogue.py DATA_DIRECTORY [NAME...]

A section's text gives the data file and the time budget of the rows below it, as in "on `airfoil.dat` in 2 s". Rows of
sections without such text are not changed.
"""

import re
import sys
from pathlib import Path

import torch

import neuroevo as ne
from neuroevo.pipeline.config import parse_assignment

CATALOGUE_PATH = Path(__file__).parent.parent / "docs" / "catalogue.md"


def measure_test_error(command, data_path, seconds):
    """Run a catalogue row's command, and return the best model's test error, formatted for the table."""
    arguments = command.replace("--strategy ", "--set strategy=").replace("--encoding ", "--set encoding=").split()
    pipeline = arguments[1] if arguments[0] == "run" else arguments[0]
    settings = dict(parse_assignment(argument) for argument in arguments if "=" in argument)
    model = ne.run(pipeline, data_path, time=seconds, set=settings, quiet=True).pick()
    return f"{model.test_error:.1%}" if model.labels else f"{model.test_error:.2f}"


def update_catalogue(data_directory, *names):
    """Measure the rows in `names`, or all rows if it is empty. The file is rewritten after each row."""
    lines, section_match = CATALOGUE_PATH.read_text().split("\n"), None
    for index, line in enumerate(lines):
        section_match = None if line.startswith("#") else re.search(r"on `(\S+)` in (\d+) s", line) or section_match
        cells = line.split(" | ")
        if section_match and line.startswith("| `") and (not names or cells[0].strip("| `") in names):
            file_name, seconds = section_match.groups()
            test_error = measure_test_error(cells[2].strip("`"), next(Path(data_directory).rglob(file_name)), seconds)
            lines[index] = " | ".join([*cells[:-1], test_error]) + " |"
            print(lines[index], flush=True)
            CATALOGUE_PATH.write_text("\n".join(lines))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    update_catalogue(*sys.argv[1:])
