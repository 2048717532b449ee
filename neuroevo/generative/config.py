"""The training settings of an island. The pipeline `e-gan` has the E-GAN paper's values, unlike the defaults."""

from typing import Literal

from pydantic import Field

from neuroevo.core.schema import Schema

Mutation = Literal["heuristic", "minimax", "least-squares"]


class GanConfig(Schema):
    """Settings of E-GAN training on one island. The `critic_*` settings apply to the discriminator."""

    parents: int = Field(default=1, ge=1, le=64)  #: The population size.
    mutations: list[Mutation] = Field(default=["heuristic", "minimax", "least-squares"], min_length=1, max_length=3)
    selection: Literal["sum", "pareto"] = "sum"
    gamma: float = Field(default=0.05, ge=0)  #: The weight of diversity in the "sum" selection.
    select_every: int = Field(default=50, ge=1)  #: Generator steps between selections.
    batch: int = Field(default=64, ge=2, le=8192)
    fitness_samples: int = Field(default=256, ge=2, le=8192)
    critic_steps: int = Field(default=1, ge=1, le=100)
    critic_width: int = Field(default=128, ge=1, le=4096)
    penalise_every: int = Field(default=4, ge=1)  #: Discriminator steps between gradient penalties.
    #: Whether the learning rates decay to 0 late in the run, and the gradient penalty to 1% over the whole run.
    anneal: bool = True
    average: float = Field(default=0.99, ge=0, lt=1)  #: The decay of the weight EMA that is scored and saved.
