"""`Evolved`, the result of `ne.evolve`."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.core.records import CompletedTrial
from neuroevo.kernels.module_state import copy_module, is_dense_tensor
from neuroevo.kernels.state_dict import filter_weights


class Evolved:
    """The evolved weights of a user's module, as `Run.pick` returns them.

    Attributes:
        id: The trial id.
        score: The value of the user's score function, or else the loss on the data.
        standard_error: The standard error of `score` if that is the mean of noisy values; otherwise None.
        params: The number of trainable parameters.
        connections: The number of non-zero weights, excluding biases.
        state_dict: The weights, for the `load_state_dict` of the user's module.
    """

    def __init__(self, completed: CompletedTrial, weights: bytes, template: nn.Module | None) -> None:
        self.id, self.score = completed.id, completed.loss
        self.standard_error = completed.values.get("standard_error")
        self.params, self.connections = completed.values["params"], completed.values["connections"]
        with wrap_read_errors(f"the weights of model {completed.id}"):
            self.state_dict: Mapping[str, Tensor] = filter_weights(safetensors.torch.load(weights))
            self._module = None if template is None else copy_module(template)
            if self._module is not None:
                # Sparse buffers and extra state are not stored.
                omitted_entries = {
                    name: value for name, value in self._module.state_dict().items() if not is_dense_tensor(value)
                }
                self.state_dict = {**omitted_entries, **self.state_dict}
                self._module.load_state_dict(self.state_dict)
                self._module.eval()

    @property
    def module(self) -> nn.Module:
        """A copy of the user's module with the evolved weights, in evaluation mode.

        Raises:
            InputError: If the run was loaded without `module=`, since a run directory stores no code.
        """
        if self._module is None:
            raise InputError("A run stores no code. Open it with ne.load(path, module=yours), or use .state_dict.")
        return self._module

    def __repr__(self) -> str:
        return f"Evolved(id={self.id}, params={self.params}, score={self.score:.6g})"
