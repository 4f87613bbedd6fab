"""`spikeproof audit`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spikeproof.cli.options import Code, Device, Json, Overwrite, Seed
from spikeproof.cli.output import columns, emit
from spikeproof.errors import InputError

if TYPE_CHECKING:
    from spikeproof.records.audit import Accuracy, AuditRecord, SpikingLayers

PROTOCOLS = {"known": "draw known", "redraw": "redraw", "fresh": "fresh draw per step"}


def _attacks(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Attacks")


def _yours(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Your own model")


def command(
    target: Annotated[str, typer.Argument(help="A run folder, file.py:factory or package.module:factory.")],
    data: Annotated[str | None, typer.Option(help="A data set's name or path. Default: the run's.")] = None,
    split: Annotated[
        str, typer.Option(help="test, or validation: what the run's training held out.")
    ] = "test",
    eps: Annotated[
        list[str] | None,
        typer.Option(help="8/255, 0.031, or a list for a curve. Default: the run's, else 8/255."),
    ] = None,
    norm: Annotated[
        str | None, typer.Option(help="linf, l2, or l0 for events. Default: the run's, else linf.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Size of the class-balanced test subset.")] = 1000,
    level: Annotated[str | None, typer.Option(help="quick, standard (the default) or thorough.")] = None,
    require: Annotated[
        float | None,
        typer.Option(help="Exit with 1 unless the audit is trusted and its interval lies at or above this."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The audit's folder. Default: one under audits/.")] = None,
    attacks: Annotated[
        list[str] | None,
        _attacks("Run each on every sample, as in 'fgsm,pgd(steps=7,gradient=rga),my.py:attack'."),
    ] = None,
    gradient: Annotated[str | None, _attacks("Spike gradient for the --attacks that name none.")] = None,
    source: Annotated[str | None, _attacks("A run folder or factory to transfer attacks from.")] = None,
    adversarial: Annotated[Path | None, _attacks("Your own inputs (.npy, .npz) to check and count.")] = None,
    draws: Annotated[int | None, _attacks("Draws per gradient for a randomized model.")] = None,
    weights: Annotated[Path | None, _yours("Its checkpoint.")] = None,
    weights_key: Annotated[
        str | None, _yours("Which set of weights in the checkpoint, as in model_ema.")
    ] = None,
    arguments: Annotated[
        list[str] | None, _yours("KEY=VALUE for the factory. Repeat for several.", "--arg")
    ] = None,
    loop: Annotated[
        str | None, _yours("Who runs the time loop: model, or audit (one call per step).")
    ] = None,
    layout: Annotated[
        str | None,
        _yours("It takes a sequence: TN for (T, N, ...), NT for (N, T, ...), or folded as 'T*N' or 'N*T'."),
    ] = None,
    steps: Annotated[int | None, _yours("Time steps per image, with --loop audit or --layout.")] = None,
    encoder: Annotated[
        str | None, _yours("Turn the input into spikes over --steps: poisson or latency.")
    ] = None,
    input_shape: Annotated[str | None, _yours("Reshape each sample or step, as in 784 or 28,28.")] = None,
    output: Annotated[str | None, _yours("Position or key of the logits among its outputs.")] = None,
    reduce: Annotated[
        str | None,
        _yours(
            "How steps become logits: mean (the default), sum, last, max, or first for the output that fires first."
        ),
    ] = None,
    population: Annotated[
        bool, _yours("Each class has a group of neighbouring outputs.", "--population")
    ] = False,
    mean: Annotated[str | None, _yours("Subtracted from the input, per channel: 0.485,0.456,0.406.")] = None,
    std: Annotated[str | None, _yours("The input is divided by it, per channel: 0.229,0.224,0.225.")] = None,
    spike: Annotated[list[str] | None, _yours("A step function, class or submodule that was missed.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="An inference setting, as in stod.kernels=false.")
    ] = None,
    code: Code = None,
    batch_size: Annotated[
        int, typer.Option(min=1, help="Samples per pass. Lower it if memory runs out.")
    ] = 64,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Attack a model, and tell how much of its robustness is real."""
    if require is not None and not 0 <= require <= 1:
        raise InputError(f"--require is {require:g}. Give a fraction from 0 to 1, such as 0.3 for 30%.")
    from spikeproof.auditing.from_disk import audit_run
    from spikeproof.records.text import parse_assignments

    # What a user's model or attack prints must not end up among the results.
    with redirect_stdout(sys.stderr):
        result = audit_run(
            target,
            out,
            eps=",".join(eps) if eps else None,
            data=data,
            split=split,
            weights=weights,
            source=source,
            adversarial=adversarial,
            settings=parse_assignments(settings or ()),
            code=code or (),
            device=device,
            overwrite=overwrite,
            norm=norm,
            level=level,
            attacks=attacks,
            gradient=gradient,
            samples=samples,
            seed=seed,
            batch_size=batch_size,
            draws=draws,
            arguments=parse_assignments(arguments or ()),
            loop=loop,
            layout=layout,
            steps=steps,
            output=output,
            reduce=reduce,
            mean=mean,
            std=std,
            spike=spike,
            encoder=encoder,
            input_shape=input_shape,
            population=population,
            weights_key=weights_key,
        )
    record, folder = result.record, result.folder
    shortfall = _shortfall(record, require)
    closing = [f"Report: {folder}{os.sep}report.html", *([shortfall] if shortfall else [])]
    emit(
        {**record.model_dump(mode="json"), "folder": str(folder)},
        "\n".join([_summary(record), *closing]),
        as_json,
    )
    if shortfall:
        raise typer.Exit(1)


def _shortfall(record: "AuditRecord", require: float | None) -> str | None:
    if require is None:
        return None
    if not record.trusted:
        return "Requirement not met: the audit cannot be trusted."
    if record.robust.low < require:
        return (
            f"Requirement not met: the interval reaches down to {record.robust.low:.1%}, below {require:.1%}."
        )
    return None


def _summary(record: "AuditRecord") -> str:
    rows = [_row("clean", record.clean)]
    for attack in record.attacks:
        if attack.role in ("literature", "named") and attack.accuracy is not None:
            rows.append([attack.name, f"{attack.accuracy:6.1%}", "this attack alone"])
    for key, name in PROTOCOLS.items():
        if accuracy := getattr(record.protocols, key, None):
            rows.append(_row(name, accuracy))
    rows += [_row(f"audited at {point.eps:.4g}", point.robust) for point in record.curve[:-1]]
    rows.append(_row("audited", record.robust))
    rows += [
        [attack.name, f"{attack.accuracy:6.1%}", "no bound on eps; not counted"]
        for attack in record.unbounded
    ]
    threat = f"{record.threat.norm} eps {record.threat.eps:.4g}"
    lines = [f"{record.subject.model}: {record.samples} samples, {threat}", columns(rows)]
    lines += [_layers(record.spiking_layers), *record.notes]
    for check in record.checks:
        if not check.passed:
            advice = check.remedy if check.in_doubt else None
            parts = [f"{check.name}:", check.detail, check.escalation, advice]
            lines.append(" ".join(part for part in parts if part))
    return "\n".join(
        [*lines, "Trusted." if record.trusted else "NOT TRUSTED: the true accuracy may be lower."]
    )


def _layers(layers: "SpikingLayers") -> str:
    return f"Spiking layers: {layers.found} found, {layers.swapped} reached."


def _row(name: str, accuracy: "Accuracy") -> list[str]:
    return [name, f"{accuracy.accuracy:6.1%}", f"95% interval {accuracy.low:.1%} to {accuracy.high:.1%}"]
