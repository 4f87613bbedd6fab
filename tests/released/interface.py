"""Everything that a user's program can name, as lines of text. Run by a release, it prints what that offers."""

import inspect
import tempfile
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import typer

import spikeproof
from spikeproof.cli.app import app

BY_PATH = ["spikeproof.data.sources:load", "spikeproof.nn.backend:reference_kernels"]
# What the manual names on the objects that users are handed.
ATTRIBUTES = {
    "run": "folder finished recipe facts metrics load dataset",
    "dataset": "train test classes shape name",
    "split": "take labels",
    "result": "record adversarial folder save",
    "target": "logits gradient fooled uniform batch_size",
    "threat": "norm eps low high project contains steepest size start random_start",
    "step": "model clean x y logits logits_on task_loss threat progress count epoch epochs samples "
    "generator seed memory",
    "preparation": "batches reference",
    "neuron": "trace",
}
ATTACK = """
import spikeproof

def attack(target, x, y, threat):
    spikeproof.handed(target=target, threat=threat)
    return x
"""


def arguments(name, function):
    """A positional argument keeps its place, and every argument its name."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if positional:
            yield f"{name} takes {parameter.name} in place {place}"
        if positional or parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name}="
        if parameter.default is not parameter.empty:
            yield f"{name} can do without {parameter.name}"


def python_names():
    offered = {
        f"{m.__name__}.{name}": getattr(m, name) for m in (spikeproof, spikeproof.nn) for name in m.__all__
    }
    offered |= {path: getattr(import_module(path.split(":")[0]), path.split(":")[1]) for path in BY_PATH}
    for name, thing in offered.items():
        yield name
        if callable(thing) and thing not in (spikeproof.InputError, spikeproof.Defense):
            yield from arguments(name, thing)
        for member, method in vars(thing).items() if inspect.isclass(thing) else ():
            if inspect.isfunction(method) and not member.startswith(("_", "model_", "extra_repr")):
                yield from arguments(f"{name}.{member}", method)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"spikeproof {name} {flag}" for p in command.params for flag in p.opts if flag[0] == "-")


def keys(name, tree):
    for key, value in tree.items():
        yield f"{name}.{key}"
        inner = value[0] if isinstance(value, list) and value else value
        yield from keys(f"{name}.{key}", inner) if isinstance(inner, dict) else ()


def handed_objects(folder):
    """Train and audit with a defense and an attack of one's own, and describe what they and the caller get."""
    lines = []

    def handed(**things):
        for name, thing in things.items():
            for attribute in ATTRIBUTES[name].split():
                lines.append(f"{name}.{attribute}")
                if inspect.ismethod(method := getattr(thing, attribute)):
                    lines.extend(arguments(f"{name}.{attribute}", method))

    class Looking(spikeproof.Defense):
        def prepare(self, model, preparation):
            handed(preparation=preparation)

        def loss(self, step, loss):
            handed(step=step)
            return loss

    x, y = torch.rand(16, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 2
    data = {"x_train": x[:12], "y_train": y[:12], "x_test": x[12:], "y_test": y[12:]}
    run = spikeproof.train(
        f"{folder}/run", data=data, model="convnet", width=0.125, epochs=1, defense=Looking()
    )
    Path(folder, "mine.py").write_text(ATTACK)
    with patch.object(spikeproof, "handed", handed, create=True):
        result = spikeproof.audit(run.load([Looking]), x, y, eps=0.1, attacks=f"{folder}/mine.py:attack")
    handed(
        run=run,
        dataset=run.dataset(data),
        split=run.dataset(data).test,
        result=result,
        neuron=spikeproof.nn.LIF(),
    )
    yield from lines
    yield f"result.adversarial unpacks into {len(tuple(result.adversarial))} arrays"
    yield from keys("audit.json", result.record.model_dump())
    yield from keys("recipe", run.recipe.model_dump())


def interface():
    with tempfile.TemporaryDirectory() as folder:
        return {*python_names(), *flags(), *handed_objects(folder)}


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
