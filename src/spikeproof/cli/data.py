"""`spikeproof data`: what a data set or a recording holds."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof import progress
from spikeproof.cli.options import (
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.errors import InputError

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
CLASSES_TO_PRINT = 30
AXES = {
    "image": "channels × height × width",
    "frames": "frames × polarities × height × width",
    "signal": "channels × length",
    "spikes": "steps × inputs",
    "features": "features",
}


@with_flags(
    flag("out", Path, "Draw a contact sheet to this .png, or into this folder."),
    flag("range", str, "LOW,HIGH: the range of inputs that are not images, such as -1,1."),
    flag("axes", str, "A letter for each axis of a sample, as in TF or CHWT."),
    flag(
        "recordings",
        Path,
        "Write simulated event recordings of moving-bars, or of any images, to this new folder.",
    ),
    flag("settings", list[str], "A data option, such as frames=10 or skip_bad=true.", "--set"),
    flag("overwrite", bool, "Replace an existing contact sheet."),
)
def command(
    data: Annotated[str, typer.Argument(help="A name, such as fashion-mini, or a path.")],
    out: Path | None,
    recordings: Path | None,
    settings: dict[str, Any],
    overwrite: bool,
    as_json: bool,
    **flags: str | None,
) -> None:
    """Describe a data set: its sizes, classes, shape and range, and any samples that are in both splits."""
    from spikeproof.data.options import DataOptions
    from spikeproof.data.preview.summary import describe
    from spikeproof.data.simulated_recordings import write_recordings
    from spikeproof.records.settings import validate

    values = {key.removeprefix("dataset."): value for key, value in settings.items()}
    options = validate(
        DataOptions, values | {key: value for key, value in flags.items() if value}, "Data options"
    )
    sheet = _sheet_path(out, overwrite) if out else None
    if recordings:
        write_recordings(data, recordings, options)
        data = str(recordings.absolute())
    summary = describe(data, options, sheet)
    for warning in summary["warnings"]:
        progress.say(f"warning: {warning}")
    emit(summary, _as_text(summary) + (f"\n\nContact sheet: {sheet}" if sheet else ""), as_json)


def _sheet_path(out: Path, overwrite: bool) -> Path:
    sheet = out / "contact-sheet.png" if out.is_dir() or not out.suffix else out
    if sheet.suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(
            f"Cannot draw a {sheet.suffix} file. End --out in one of {', '.join(PICTURE_SUFFIXES)}."
        )
    if sheet.exists() and not overwrite:
        raise InputError(f"{sheet} exists. Choose another --out, or pass --overwrite.")
    return sheet


def _as_text(summary: dict[str, Any]) -> str:
    low, high = summary["range"]
    axes = AXES[summary["kind"]]
    facts = [
        ["data", summary["name"]],
        ["shape", f"{' × '.join(map(str, summary['shape']))} ({axes})"],
        [
            "range",
            f"{low:.4g} to {high:.4g}" + (", from bytes divided by 255" if summary.get("scaled") else ""),
        ],
    ]
    if "events" in summary:
        return columns([*facts, ["events", f"{summary['events']:,}, of which {summary['on']:,} ON"]])
    facts += [
        ["samples", f"{summary['train']:,} train, {summary['test']:,} test"],
        ["split", f"{summary['split']} ({summary['split_hash']})"],
        ["classes", f"{len(summary['classes']):,}"],
    ]
    if summary["skipped"]:
        facts.append(["skipped", f"{summary['skipped']:,} damaged"])
    return f"{columns(facts)}\n\n{_class_table(summary['classes'], summary['counts'])}"


def _class_table(classes: list[str], counts: dict[str, list[int]]) -> str:
    rows = [
        [str(label), name, *(f"{sizes[label]:,}" for sizes in counts.values())]
        for label, name in enumerate(classes[:CLASSES_TO_PRINT])
    ]
    if len(classes) > CLASSES_TO_PRINT:
        rows.append(["…", "all classes", *(f"{min(sizes):,} to {max(sizes):,}" for sizes in counts.values())])
    return columns([["label", "class", *counts], *rows])
