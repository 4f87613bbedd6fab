"""An exported net.c, compiled with the example that drives it."""

import re
import subprocess
from pathlib import Path

import torch

DRIVER = Path(__file__).parents[3] / "examples" / "check_samples.c"
WARNINGS = ["all", "extra", "conversion", "shadow", "vla", "strict-prototypes", "error"]
STRICT = ["-std=c99", "-pedantic-errors", *(f"-W{warning}" for warning in WARNINGS)]


def compiled(folder, *flags):
    """Gives a function from samples in whole levels to their classes, their certificates and their logits."""
    subprocess.run(["gcc", *STRICT, *flags, "-I", folder, DRIVER, "-o", folder / "check"], check=True)
    scale = float(re.search(r"Times (\S+), the logits", (folder / "net.c").read_text())[1])

    def check(levels, y, norm, budget):
        rows = torch.cat([y[:, None], levels.flatten(1).long()], 1).tolist()
        text = "\n".join(" ".join(map(str, row)) for row in rows)
        done = subprocess.run(
            [folder / "check", norm, str(budget)], input=text, text=True, capture_output=True, check=True
        )
        table = torch.tensor([list(map(int, line.split())) for line in done.stdout.splitlines()])
        return table[:, 0], table[:, 1].bool(), table[:, 2:].double() * scale

    return check
