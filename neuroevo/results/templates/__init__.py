"""The Jinja templates of the report, the model card and the exported model.py."""

import html
import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(name: str, **values: object) -> str:
    """Render `name`.jinja with `values`. Only HTML templates escape values automatically."""
    return _get_environment().get_template(f"{name}.jinja").render(values)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=lambda name: ".html" in str(name),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["markdown"] = _escape_markdown
    return environment


def _escape_markdown(value: object) -> str:
    text = html.escape(str(value), quote=False)
    return re.sub(r"[][\\`*_|~$!\x00-\x1f]", lambda match: f"&#{ord(match[0])};", text)
