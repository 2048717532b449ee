"""The settings of the federated trainer."""

from pydantic import Field

from neuroevo.core.schema import Schema


class FederatedConfig(Schema):
    """The simulated clients, the partition of the rows among them, and the length of training."""

    clients: int = Field(default=20, ge=1, le=10_000)
    iid: bool = True  #: Otherwise each client has two shards of the rows sorted by target.
    rounds: int = Field(default=20, ge=1)
    local_epochs: int = Field(default=5, ge=1)
