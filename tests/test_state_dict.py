"""Loading a state dict requires exactly the declared keys."""

import pytest
from local_optimizer_support import create_local_optimizer
from optimizer_support import create_optimizer, run_asks
from registry_names import LOCAL_OPTIMIZER_NAMES

from neuroevo.core.builtins import REGISTRY


@pytest.mark.parametrize(
    ("create", "name"),
    [(create_optimizer, name) for name in REGISTRY["optimizer"]]
    + [(create_local_optimizer, name) for name in LOCAL_OPTIMIZER_NAMES],
)
def test_missing_or_unknown_key_is_rejected(create, name):
    optimizer = create(name)
    state = optimizer.state_dict()
    for missing_key in state:
        with pytest.raises(ValueError, match=rf"{type(optimizer).__name__}: it has missing keys \['{missing_key}'\]"):
            optimizer.load_state_dict({key: value for key, value in state.items() if key != missing_key})
    with pytest.raises(ValueError, match=r"unknown keys \['extra'\]"):
        optimizer.load_state_dict(state | {"extra": 1})


def test_nested_state_is_validated():
    optimizer = create_optimizer("pso")
    state = optimizer.state_dict()
    state["noise"]["cpu"] = state["noise"].pop("host")
    with pytest.raises(ValueError, match=r"RandomSource: it has missing keys \['host'\] and unknown keys \['cpu'\]"):
        optimizer.load_state_dict(state)


def test_optional_key_is_stored_once_assigned():
    optimizer = create_optimizer("ga-reverse")
    run_asks(optimizer, 1)
    assert "brood" not in optimizer.state_dict()
    run_asks(optimizer, 1)
    assert optimizer.state_dict()["brood"] is optimizer.offspring
