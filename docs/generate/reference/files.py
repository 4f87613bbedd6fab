"""The keys of the files that users write, and the fields of those that spikeproof writes."""

from pkgutil import resolve_name

from pydantic import BaseModel

from docs.generate.markdown import paragraphs, prose
from docs.generate.reference.fields import arrays_table, record_table, settings_table
from spikeproof.runs.recipe import Recipe
from spikeproof.studies.definition import StudyDefinition


def recipe_keys() -> str:
    # In a file, each defense's settings stand under its own name.
    return settings_table(Recipe, [key for key in Recipe.model_fields if key != "defense_settings"])


def study_keys() -> str:
    return paragraphs(prose(StudyDefinition.__doc__), settings_table(StudyDefinition))


def record(name: str) -> str:
    """`name` is a class under `spikeproof.records`, such as `audit.AuditRecord`."""
    schema = resolve_name(f"spikeproof.records.{name}")
    return record_table(schema) if issubclass(schema, BaseModel) else arrays_table(schema)
