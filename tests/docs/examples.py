"""Taking the examples out of a page of the manual, and running them at a small size."""

import re
import runpy
import shlex
import sys
from unittest.mock import patch

from docs.generate.pages import ROOT

# Later flags win, so these shrink each command to a moment's work.
SMALLER = {
    "train": "--epochs 1 --set width=0.0625 --set train_samples=40",
    "audit": "--samples 4 --attacks fgsm --draws 1",
    "diagnose": "--samples 2 --curvature-samples 1",
}


def examples(page, language):
    """`page` is a path under docs/."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def commands(page, block=None):
    """The words of each shell command on the page, or in one of its blocks."""
    blocks = examples(page, "(?:ba)?sh")
    text = "".join(blocks) if block is None else blocks[block]
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def run_commands(page, cli, block=None, smaller=SMALLER):
    """Run them in order, and return the last one's outcome."""
    for program, *words in commands(page, block):
        words = [str(ROOT / word) if word.startswith(("examples/", "scripts/")) else word for word in words]
        if program == "python":
            with patch.object(sys, "argv", words):
                runpy.run_path(words[0], run_name="__main__")
        else:
            outcome = cli(*words, *smaller.get(words[0], "").split())
            assert outcome.status == 0, outcome.err
    return outcome


def run_python(page, block=None):
    """Run the page's Python, or one block of it, and return the names that it defines."""
    blocks = examples(page, "python")
    exec("\n".join(blocks) if block is None else blocks[block], names := {})
    return names
