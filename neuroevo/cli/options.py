"""The arguments and options that several command modules share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def make_option(help_text: str, metavar: str) -> object:
    """Return a Typer option that does not append its default to `help_text`."""
    return Option(help=help_text, metavar=metavar, show_default=False)


RunPath = Annotated[Path, Argument(help="A run directory.")]
Where = Annotated[list[str] | None, make_option("Filter the models, as in 'params<=5000'.", "CONDITION")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Force = Annotated[bool, Option("--force", help="Replace existing output. Inputs and runs are never replaced.")]
Plugins = Annotated[list[str] | None, make_option("Import a module that calls ne.register.", "MODULE")]
Device = Annotated[str | None, make_option("Default: auto.", "auto|cpu|cuda")]
Tls = Annotated[str | None, make_option("The cluster's certificates, from `neuroevo certificates`.", "DIR")]
Insecure = Annotated[bool, Option("--insecure", help="Allow a scheduler on another host without TLS.")]


def load_plugins(module_names: list[str] | None) -> list[Path]:
    """Import the modules that --plugin names, and return their source files."""
    if not module_names:
        return []
    from neuroevo.core.plugins import import_reference

    return [Path(file) for name in module_names if (file := getattr(import_reference(name), "__file__", None))]
