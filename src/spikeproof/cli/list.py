import textwrap

from spikeproof.cli.options import (
    with_flags,
)
from spikeproof.cli.output import emit


@with_flags()
def command(as_json: bool) -> None:
    """List the models, defenses, attacks, data sets, recipes and studies."""
    from spikeproof.attacks.catalog import ATTACKS
    from spikeproof.data.sources import NAMES
    from spikeproof.defenses.catalog import DEFENSES
    from spikeproof.models.catalog import MODELS
    from spikeproof.runs.recipe import RECIPES
    from spikeproof.studies.definition import STUDIES

    names = {
        "models": [*MODELS],
        "defenses": ["none", *DEFENSES],
        "attacks": [*ATTACKS],
        "data": [*NAMES],
        "recipes": [*RECIPES],
        "studies": [*STUDIES],
    }
    lines = [
        textwrap.fill(
            ", ".join(entries),
            100,
            initial_indent=f"{kind:10}",
            subsequent_indent=" " * 10,
            break_on_hyphens=False,
        )
        for kind, entries in names.items()
    ]
    emit(names, "\n".join(lines), as_json)
