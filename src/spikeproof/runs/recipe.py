"""The recipe: every choice that decides what a run's weights come out as."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field, field_validator

from spikeproof import seeds
from spikeproof.data.dataset import Split
from spikeproof.data.options import DataOptions
from spikeproof.data.sampling import balanced_indices, holdout
from spikeproof.errors import InputError
from spikeproof.models.blueprint import ModelSettings
from spikeproof.records.flags import Driving
from spikeproof.records.input import NEXT_CHANNEL
from spikeproof.records.run import FORMAT
from spikeproof.records.settings import LARGEST, MOST, Number, Settings, flattened, merged, validate

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
# The `data` of a run that was given tensors or a Dataset.
IN_MEMORY = "(in memory)"
# The keys that decide which samples are held out.
HOLDOUT_KEYS = ("validation", "train_samples", "dataset.split_seed")
_Budget = Annotated[Number, Field(ge=0, le=LARGEST)]


class Augmentation(Settings):
    crop: int = Field(default=0, ge=0, le=1024)
    """Pad each image by this many pixels, and crop it at a random place."""
    flip: bool = False
    """Mirror half of the images. A built-in recipe does so only with data that is known to allow it."""
    cutout: int = Field(default=0, ge=0, le=4096)
    """Erase a square with this side from each image."""
    warp: float | None = Field(default=None, ge=0, le=1)
    """Turn each image by up to this angle in radians, stretch and shear it by half as much, and bend it."""


class Recipe(ModelSettings):
    """The keys of a recipe. Each defense adds a table under its own name."""

    format: Literal[1] = FORMAT  # type: ignore[assignment]
    """The version of the file's layout."""
    data: str = "fashion-mini"
    """A data set's name or path."""
    model: str = "spiking-convnet"
    """A built-in model's name, or your own as `file.py:factory`."""
    defense: list[str] = Field(default_factory=list)
    """Built-in defenses by name, or your own as `file.py:Class`. The built-in ones may come in any order."""
    init: str | None = None
    """A run, a file of weights or a built-in recipe to start from."""
    twin: dict[str, Any] = Field(default_factory=dict)
    """Changes to the recipe that `init` names, such as `twin.epochs = 5`."""
    calibrate: bool = True
    """Whether a conversion fits each channel's range. If not, it copies the weights."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """The seed of the starting weights and of every random choice in training."""
    norm: Literal["linf", "l2", "l0", "shift"] = "linf"
    """The threat to train against, and the audit's default. `l0` and `shift` need counts of events."""
    eps: _Budget | list[_Budget] = 8 / 255
    """Their budget in the input's units, or each channel's. Only pixels under `linf` have a default: 0.1 for the
    MNIST family.
    """

    epochs: int = Field(10, ge=0, le=100_000)
    """With 0 epochs, the starting weights are validated and stored."""
    batch_size: int = Field(64, ge=2, le=MOST)
    """Samples per update, over all processes and all accumulated pieces."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD with momentum, or AdamW."""
    learning_rate: float = Field(0.05, ge=0, le=LARGEST)
    """The rate at the end of the warm-up."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = False
    """Whether SGD uses Nesterov's momentum."""
    weight_decay: float = Field(5e-4, ge=0, le=LARGEST)
    """The optimizer's weight decay."""
    muon_rate: float | None = Field(None, gt=0, lt=1)
    """Train the convolutions with Muon, and only the rest with `optimizer`. A step moves each weight by this
    share of its norm, which never changes, so batch norm should follow. 0.03 suits a short run.
    """
    schedule: Literal["cosine", "linear", "steps", "constant"] = "cosine"
    """How the rate falls. It is set at every step. `steps` divides it by ten at each milestone."""
    milestones: list[Annotated[Number, Field(gt=0, lt=1)]] = Field(default_factory=lambda: [0.5, 0.75])
    """The fractions of the run at which the schedule `steps` cuts the rate."""
    warmup: float = Field(0.1, ge=0, lt=1)
    """The fraction of the run over which the rate rises from zero."""
    loss: Literal["per-step", "mean"] = "per-step"
    """The mean of each step's cross-entropy, or the cross-entropy of the mean logits."""
    label_smoothing: float | None = Field(None, gt=0, lt=1)
    """The share of each label that the cross-entropy spreads over all classes."""
    logit_scale: float | None = Field(None, gt=0, le=LARGEST)
    """A factor on the logits in the loss. About 8 suits outputs that are firing rates."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`bfloat16` uses autocast, and leaves the weights and audits in float32. A CPU without it warns and uses float32.
    On a GPU, `float32` uses TF32.
    """
    bits: int | None = Field(None, ge=2, le=16)
    """Make a spiking network's weights integers of this many bits, and its membranes 16-bit ones. Given to a
    trained run, it rounds that run. Given to `train`, it trains with the rounded weights: throughout with
    `init`, and otherwise in the last quarter. `none` turns it off.
    """
    accumulate: int = Field(1, ge=1, le=MOST)
    """Work through each batch in this many pieces, to save memory. Batch norm sees one piece at a time."""
    recompute: bool = False
    """Save memory by running each stage again in the backward pass. The weights come out the same."""
    cuda_graph: bool = True
    """On a GPU, replay steps as a CUDA graph where that is possible. The weights come out the same."""

    validation: float = Field(0.1, gt=0, lt=1)
    """The share of each class that is held out of the training data. Training never reads the test set."""
    train_samples: int | None = Field(None, ge=4, le=MOST)
    """Use a class-balanced subset of this size. It and the holdout follow `dataset.split_seed`, not `seed`.
    """
    gtc_batches: int = Field(4, ge=0, le=MOST)
    """The number of batches on which GTC is measured after each epoch. With 0 it is not."""
    tensorboard: bool = False
    """Also log to `RUN/tensorboard`. This needs the extra `tensorboard`."""
    augment: Augmentation = Augmentation()
    """Random changes to the training images."""
    dataset: DataOptions = DataOptions()
    """How the data is read."""
    driving: Driving | None = None
    """The flags of `audit` that say how a model of your own is built and called, such as `loop` and `steps`."""
    # In a file, each of these tables stands at the top level under its defense's name.
    defense_settings: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("defense", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        return defense_list(names)

    @field_validator("eps", mode="before")
    @classmethod
    def _split_channels(cls, eps: Any) -> Any:
        return eps.split(NEXT_CHANNEL) if isinstance(eps, str) and NEXT_CHANNEL in eps else eps

    @field_validator("bits", mode="before")
    @classmethod
    def _spell_float(cls, bits: Any) -> Any:
        return None if bits == "none" else bits

    @field_validator("driving")
    @classmethod
    def _storable(cls, driving: Driving | None) -> Driving | None:
        if driving and None in driving.arguments.values():
            raise InputError("A recipe cannot hold the argument None. Make it the factory's default.")
        return driving if driving and driving.given else None

    def as_table(self) -> dict[str, Any]:
        table = self.model_dump(exclude_none=True)
        settings = table.pop("defense_settings")
        if self.driving:
            table["driving"] = self.driving.model_dump(mode="json", exclude_defaults=True)
        if not self.twin:
            del table["twin"]
        return {"format": table.pop("format"), **table, **settings}

    def as_toml(self) -> str:
        return tomli_w.dumps(self.as_table())

    def deciding_keys(self) -> dict[str, Any]:
        """The dotted keys that bear on the weights. The data counts by its content, not by where it lies."""
        free = {"data", "dataset.root", "dataset.workers", "tensorboard", "recompute", "cuda_graph"}
        return {key: value for key, value in flattened(self.as_table()).items() if key not in free}

    def model_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(ModelSettings.model_fields))


def parse_recipe(table: Mapping[str, Any], where: str) -> Recipe:
    """A recipe from the layout of a file, in which each defense has a table of its own."""
    names = [table_name(name) for name in defense_list(table.get("defense", []))]
    settings = {name: table[name] for name in names if name in table}
    rest = {key: value for key, value in table.items() if key not in settings}
    return validate(Recipe, {**rest, "defense_settings": settings}, where)


def for_inference(recipe: Recipe, settings: Mapping[str, Any], where: str) -> Recipe:
    """`recipe` with `settings`, none of which may be one that only training reads."""
    changed = parse_recipe(merged(recipe.as_table(), settings), where)
    training_only = Recipe.model_fields.keys() - {
        *ModelSettings.model_fields,
        "model",
        "defense",
        "dataset",
        "bits",
        "driving",
    }
    for key in sorted(training_only & merged(settings).keys()):
        own_flag = f" An audit takes --{key}." if key in ("data", "eps", "norm", "seed") else ""
        raise InputError(f"{where}: {key} has no effect on a trained model. Leave it out.{own_flag}")
    return changed


def kept_and_held(recipe: Recipe, available: Split) -> tuple[Split, Split]:
    """The samples that `recipe` trains on, and those that it holds out for validation."""
    # The data's own split seed, so that runs with different seeds are validated on the same samples.
    seed = seeds.derive(recipe.dataset.split_seed, "validation")
    if recipe.train_samples:
        available = available.subset(balanced_indices(available.labels, recipe.train_samples, seed))
    kept, held = holdout(available.labels, recipe.validation, seed)
    return available.subset(kept), available.subset(held)


def defense_list(names: Any) -> list[Any]:
    """From "stod,at", a list, or one defense. "none" stands for the empty list."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    names = list(names) if isinstance(names, list | tuple) else [names]
    if "none" in names and len(names) > 1:
        raise InputError('The defense "none" cannot be combined with others. Leave it out.')
    return [] if names == ["none"] else names


def table_name(defense: object) -> str:
    """A built-in defense's name, or the class name in `file.py:Class`."""
    return str(defense).rpartition(":")[2]
