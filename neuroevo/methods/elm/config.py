"""The settings of the ELM trainers."""

from typing import Literal

from pydantic import Field

from neuroevo.trainers.one_shot import InnerSearchConfig


class ElmConfig(InnerSearchConfig):
    """The least-squares rule for the readout, and the optional search over the hidden weights."""

    rule: Literal["plain", "ridge", "incremental", "online", "weighted", "reweighted", "outlier-robust"] = "ridge"
    refit: bool = True  #: Of the incremental rule: Xu's form, which refits earlier units, or else Huang's.
    forgetting: float = Field(default=1, gt=0, le=1)  #: Of the online rule: the decay of earlier rows per chunk.
    chunk: int = Field(default=256, ge=1)  #: Of the online rule: the rows per update.
