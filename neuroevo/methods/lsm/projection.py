"""The description of the links between two groups of a liquid state machine's units."""

from typing import NamedTuple


class Projection(NamedTuple):
    """Links from each of `sources` to `out_degree` distinct `targets`. Inputs are numbered before neurons."""

    sources: range
    targets: range
    out_degree: int
    excitatory_fraction: float | None  #: Of the neurons, for a liquid's recurrent links; None for feedforward links.
