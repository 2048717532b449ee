"""Encodings, which map genomes to networks, and the functions that create one from its configuration."""

from collections.abc import Mapping
from typing import Any

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import Encoding
from neuroevo.core.registry import read_toml, resolve_entry


def read_encoding_config(name: str) -> dict[str, Any]:
    """Return an encoding's configuration: its TOML file's contents, or a registered one's name and gene space."""
    if name not in REGISTRY["encoding"]:
        return read_toml("encoding", name)
    from neuroevo.encodings.gene_space import GeneSpace

    return {"registered": name, "space": GeneSpace(REGISTRY["encoding"][name].preset["space"]).serialize_genes()}


def adapt_encoding_config(
    config: Mapping[str, Any], genes: Mapping[str, object], row_count: int, class_count: int
) -> dict[str, Any]:
    """Return `config` with a stage's `genes` overrides, and with the task's size if its family `needs_task_size`.

    A run stores the result, so that its models can be rebuilt without the data.
    """
    adapted = dict(config)
    if genes:
        if "registered" in config:
            raise InputError(
                "`genes` overrides an encoding file. A registered encoding takes its space from your code."
            )
        adapted["genes"] = {**config.get("genes", {}), **genes}
    family = str(config.get("family"))
    if family in REGISTRY["family"] and getattr(resolve_entry("family", family), "needs_task_size", False):
        adapted |= {"rows": row_count, "classes": class_count}
    return adapted


def needs_table_profile(config: Mapping[str, Any]) -> bool:
    """Return whether the encoding's configuration must be completed with the `profile` of a table."""
    family = str(config.get("family"))
    return family in REGISTRY["family"] and getattr(resolve_entry("family", family), "needs_table_profile", False)


def make_encoding(config: Mapping[str, Any], shape: tuple[int, ...], output_count: int) -> Encoding:
    """Return the encoding that `config` describes, for a task's input shape and output count."""
    if config.get("family") == "generator":
        raise InputError("its networks are generators, for `neuroevo gan`.")
    if (name := config.get("registered")) is None:
        return resolve_entry("family", str(config.get("family", "chain")))(config, shape, output_count)
    if name not in REGISTRY["encoding"]:
        raise InputError(f"The run needs your encoding {name!r}. Import the module that registers it, or use --plugin.")
    from neuroevo.encodings.builder import BuilderEncoding

    return BuilderEncoding(
        resolve_entry("encoding", name), REGISTRY["encoding"][name].preset["space"], shape, output_count
    )
