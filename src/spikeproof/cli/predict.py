import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.options import (
    CODE,
    DEVICE,
    SETTINGS,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit


@with_flags(
    flag("seed", int, "Seed of a randomized model's draws. Default: a random one.", min=0, max=2**63 - 1),
    flag("draws", int, "Passes of a randomized model to average.", default=1, min=1, max=4096),
    SETTINGS,
    CODE,
    DEVICE,
)
def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    files: Annotated[list[Path], typer.Argument(help="Images, event recordings, .npy or .npz files.")],
    seed: int | None,
    draws: int,
    settings: dict[str, Any],
    code: tuple[str, ...],
    device: str | None,
    as_json: bool,
) -> None:
    """Classify files with a trained run."""
    from spikeproof.devices import choose_device
    from spikeproof.nn.random import random_layers
    from spikeproof.opening import as_called
    from spikeproof.runs.predict import predict
    from spikeproof.runs.run import Run

    opened = Run(run)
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
