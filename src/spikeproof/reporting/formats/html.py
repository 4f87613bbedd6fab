"""Documents as one self-contained page with no script and no outside reference."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from spikeproof.progress import printable
from spikeproof.reporting.document.blocks import Block, Document
from spikeproof.reporting.document.tables import cell_text, is_strong, uncertainty_text

SIGNATURE = "<!doctype html>\n<!-- Written by spikeproof. -->"


def document(content: Document) -> str:
    return f"{SIGNATURE}\n{_environment().get_template('page.html').render(document=content)}\n"


def fragment(blocks: Sequence[Block]) -> str:
    """The blocks without a page or a style around them, for a notebook."""
    return _environment().get_template("fragment.html").render(parts=blocks)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("spikeproof.reporting.formats"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters.update(cell=cell_text, uncertainty=uncertainty_text, kind=lambda b: type(b).__name__)
    environment.tests.update(strong=is_strong)
    return environment


def _visible(value: object) -> object:
    """Control characters and undecodable bytes in a name are spelled out. Markup is a subclass, and passes."""
    return printable(value) if type(value) is str and not value.isprintable() else value
