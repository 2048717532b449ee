"""The base class of configuration schemas, whose validation errors name the setting."""

from collections.abc import Collection
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from neuroevo.core.errors import InputError, make_unknown_name_error

_RENAMED_SETTINGS = {"patience": "worker_timeout", "weight_decay": "l2_penalty"}


def make_unknown_setting_error(key: str, valid_keys: Collection[str]) -> InputError:
    """Return the error for a `key` that is not in `valid_keys`. If the setting was renamed, it gives the new name."""
    prefix, dot, name = key.replace("-", "_").rpartition(".")
    if name in _RENAMED_SETTINGS and (new_key := prefix + dot + _RENAMED_SETTINGS[name]) in valid_keys:
        return InputError(f"The setting {key!r} was renamed to {new_key!r}.")
    return make_unknown_name_error("setting", key, valid_keys)


class Schema(BaseModel):
    """An immutable pydantic model that rejects unknown settings and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_names(cls, values: object) -> object:
        for name in values if isinstance(values, dict) and cls.model_config["extra"] == "forbid" else ():
            if name not in cls.model_fields:
                raise make_unknown_setting_error(str(name), cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: object) -> Self:
        """Validate `values`. Raise InputError with the path of the first invalid setting."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            # pydantic's location also names the union branch that it tried, which is not a key of the user's input.
            keys, node = [], values
            for key in details["loc"]:
                if (isinstance(node, list) and isinstance(key, int)) or (isinstance(node, dict) and key in node):
                    keys.append(key)
                    node = node[key]  # type: ignore[index]
            is_missing = details["type"] == "missing"
            path = ".".join(map(str, keys + list(details["loc"][-1:] if is_missing else ())))
            if isinstance(cause := details.get("ctx", {}).get("error"), InputError):
                raise InputError(f"{path}: {cause}" if path else str(cause)) from None
            suffix = "" if is_missing else f"; got {details['input']!r}"
            raise InputError(f"{path}: {details['msg']}{suffix}.") from None
