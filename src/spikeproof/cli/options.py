"""Options that several commands share."""

from typing import Annotated, Any

import typer


def _yours(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Your own model")


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: the best one present.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of every random choice.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the result that spikeproof left in the output folder.")
]
Code = Annotated[
    list[str] | None,
    typer.Option(help="Your own file.py:name that the run was trained with. Repeat for several."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a recipe key, such as stod.patch=4."),
]
Range = Annotated[
    str | None,
    typer.Option("--range", metavar="LOW,HIGH", help="The values that an input may hold, if it is no image."),
]
Require = Annotated[
    float | None,
    typer.Option(help="Exit with 1 unless the audit is trusted and its interval lies at or above this."),
]
RequireCertified = Annotated[
    float | None,
    typer.Option(help="Exit with 1 unless the certified accuracy's interval lies at or above this."),
]
Target = Annotated[
    str, typer.Argument(help="A run folder, a .nir file, file.py:factory or package.module:factory.")
]
TestData = Annotated[str | None, typer.Option(help="A data set's name or path. Default: the run's.")]
Split = Annotated[str, typer.Option(help="test, or validation: what the run's training held out.")]
Samples = Annotated[int, typer.Option(min=1, help="Size of the class-balanced test subset.")]
Reading = Annotated[
    str | None,
    _yours("How a NIR file is run: nir (the default), subtract, multiples, or a library such as snntorch."),
]
Dt = Annotated[float | None, _yours("Seconds per step of a NIR file. Default: the reading's.")]
InferenceSettings = Annotated[
    list[str] | None, typer.Option("--set", help="An inference setting, as in stod.kernels=false.")
]
