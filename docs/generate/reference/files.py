"""The keys of the files that users write, and the fields of those that spikeproof writes."""

from pkgutil import resolve_name

from pydantic import BaseModel

from docs.generate.markdown import paragraphs, prose
from docs.generate.reference.fields import arrays_table, record_table, settings_table
from spikeproof.runs.recipe import Recipe
from spikeproof.studies.definition import StudyDefinition


def recipe_keys() -> str:
    # Each defense's settings stand under its own name, and those of `driving` are flags of the commands.
    return settings_table(Recipe, lambda path: not path.startswith(("defense_settings", "driving.")))


def study_keys() -> str:
    return paragraphs(prose(StudyDefinition.__doc__), settings_table(StudyDefinition))


def record(name: str) -> str:
    """`name` is a class under `spikeproof.records`, such as `audit.AuditRecord`."""
    schema = resolve_name(f"spikeproof.records.{name}")
    return record_table(schema) if issubclass(schema, BaseModel) else arrays_table(schema)
