"""An exported NIR file as the weights to start from."""

import math
import warnings
from pathlib import Path

from torch import Tensor, nn

from spikeproof.data.dataset import Dataset
from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.folding import fold
from spikeproof.graph.membranes import as_tensor
from spikeproof.graph.nir.network import NirNetwork, load_nir
from spikeproof.graph.unfolding import border, in_floats, unfold
from spikeproof.models.classifier import Classifier
from spikeproof.nn.modes import evaluating

ROUNDED_LEAK = 0.01


def take_weights(path: Path, model: nn.Module, dataset: Dataset, sample: Tensor) -> list[str] | None:
    """Put the file's weights into the fresh `model`, and return the names of its classes, if it has them."""
    if not isinstance(model, Classifier):
        raise InputError(f"{path} is a NIR file, which can start only a built-in model. Give a checkpoint.")
    network = load_nir(path)
    _check_data(path, network, dataset)
    export = network.graph(sample)
    try:
        held = in_floats(export)
        with evaluating(model):
            model.get_buffer("layers.normalize.mean").copy_(border(held))
            unfold(held, own := walk(model, sample[:2]), sample, export.whole_numbers)
    except NotUnderstood as reason:
        raise InputError(
            f"{path} cannot start this model. {reason} Give the model, width and number of classes that the "
            "file was made with, and the file that came straight from its run."
        ) from None
    if differences := _other_neurons(held, fold(own), export.whole_numbers):
        warnings.warn(
            f"The model's neurons are not those of {path}, so it will answer otherwise. They differ in "
            f"{'; '.join(differences)}. A NIR file sets neither steps nor neuron, so give them.",
            stacklevel=2,
        )
    return network.usage.classes


def _check_data(path: Path, network: NirNetwork, dataset: Dataset) -> None:
    if not network.is_export:
        raise InputError(
            f"{path} does not say how its neurons are stepped. Pass it through `spikeproof export` with its "
            "--reading, --dt and --steps, and start from the result."
        )
    if not (inputs := network.inputs):
        return
    if inputs.shape != dataset.shape:
        raise InputError(
            f"{path} takes samples of {list(inputs.shape)}, and {dataset.name} has {list(dataset.shape)}."
        )
    if (
        (split := inputs.split)
        and split.data_hash == dataset.content_hash
        and split.hash != dataset.split_hash
    ):
        mend = "Split it as before" if split.seed is None else f"Give --set dataset.split_seed={split.seed}"
        raise InputError(
            f"{path} was made with another split of {dataset.name}, so it was trained on some of these test "
            f"samples. {mend}."
        )


def _other_neurons(held: Graph, own: Graph, whole_numbers: bool) -> list[str]:
    """Each setting that differs by more than an integer network rounds it."""
    found: dict[str, str] = {}
    fires = ([n.layer for n in graph.nodes if isinstance(n.layer, layers.Fire)] for graph in (held, own))
    for theirs, ours in zip(*fires, strict=True):
        unit = float(as_tensor(theirs.neuron.threshold).min())
        slack = {"leak factor": ROUNDED_LEAK, "initial share": 1 / unit if whole_numbers else 1e-4}
        for (name, wanted), value in zip(_settings(theirs).items(), _settings(ours).values(), strict=True):
            if not math.isclose(wanted, value, abs_tol=slack.get(name, 0)):
                found.setdefault(name, f"{name} ({wanted:.3g} in the file, {value:.3g} here)")
    return list(found.values())


def _settings(fire: layers.Fire) -> dict[str, float]:
    neuron = fire.neuron
    return {
        "steps": fire.steps,
        "leak factor": float(as_tensor(neuron.leak).mean()),
        "hard reset": neuron.hard_reset,
        "initial share": float(as_tensor(neuron.initial / neuron.threshold).mean()),
    }
