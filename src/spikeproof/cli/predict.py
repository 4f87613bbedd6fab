import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from spikeproof.cli.options import Assignments, Code, Device, Json
from spikeproof.cli.output import columns, emit


def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    files: Annotated[list[Path], typer.Argument(help="Images, event recordings, .npy or .npz files.")],
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63 - 1, help="Seed of a randomized model's draws. Default: a random one."),
    ] = None,
    draws: Annotated[int, typer.Option(min=1, max=4096, help="Passes of a randomized model to average.")] = 1,
    assignments: Assignments = None,
    code: Code = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Classify files with a trained run."""
    from spikeproof.devices import choose_device
    from spikeproof.nn.random import random_layers
    from spikeproof.opening import as_called
    from spikeproof.records.text import parse_assignments
    from spikeproof.runs.predict import predict
    from spikeproof.runs.run import Run

    opened, settings = Run(run), parse_assignments(assignments or [])
    options = opened.data_options(settings)
    model = as_called(opened, opened.load(code, **settings).to(choose_device(device)))
    if seed is None:
        may_draw = random_layers(model) or code
        seed = secrets.randbits(63) if may_draw else 0
    predictions = predict(opened, model, files, options, seed, draws)
    several = {p.file for p in predictions if p.index}
    rows = [
        (f"{p.file}[{p.index}]" if p.file in several else p.file, p.name, f"{p.probability:.1%}")
        for p in predictions
    ]
    record = {"seed": seed, "draws": draws, "predictions": [asdict(p) for p in predictions]}
    emit(record, columns(rows), as_json)
