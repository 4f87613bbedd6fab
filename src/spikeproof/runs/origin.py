"""What a recipe's `init` names, and what a run takes over from it besides the weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from spikeproof.data.dataset import Dataset
from spikeproof.data.editions import CURRENT, edition
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.hashing import file_digest
from spikeproof.models.blueprint import ModelSettings
from spikeproof.models.catalog import MODELS
from spikeproof.models.conversion import CONVERSION_NEURON
from spikeproof.records.run import FACTS, WEIGHTS, is_run, read_facts, read_recipe
from spikeproof.records.settings import flattened, validate
from spikeproof.records.text import read_toml
from spikeproof.runs.recipe import HOLDOUT_KEYS, IN_MEMORY, RECIPES

Loader = Callable[[Any, DataOptions], Dataset]


class Origin:
    """A built-in recipe to train first, a run, a file of weights, or nothing. Only the first two have a `recipe`."""

    def __init__(self, init: Any) -> None:
        named = bool(init) and isinstance(init, str)
        self.built_in = named and init in RECIPES
        self.path = Path(init).expanduser().resolve() if named and not self.built_in else None
        self.run = self.path if self.path and is_run(self.path) else None
        self.recipe = read_toml(RECIPES[init]) if self.built_in else read_recipe(self.run) if self.run else {}

    @property
    def weights_hash(self) -> str | None:
        weights = self.path / WEIGHTS if self.path and self.path.is_dir() else self.path
        return file_digest(weights) if weights and weights.is_file() else None

    def twin_of(self, model: str) -> str | None:
        """The ReLU twin of `model`, if this is a run of that twin, or a built-in recipe for ReLU networks."""
        twin, own = MODELS[model].twin if model in MODELS else None, self.recipe.get("model")
        return twin if own and (own == twin or (self.built_in and not MODELS[own].spiking)) else None

    def model_settings(self, model: str) -> dict[str, Any]:
        """How the model was set up and driven in a run of the same model, since its weights fit no other settings."""
        recipe = self.recipe if self.run and self.recipe.get("model") == model else {}
        driving = {"driving": recipe["driving"] | {"weights_key": None}} if "driving" in recipe else {}
        return {key: value for key, value in recipe.items() if key in ModelSettings.model_fields} | driving

    def conversion(self, model: str) -> dict[str, Any]:
        """The settings under which spikes can copy the twin's activations."""
        settings = {"width": self.recipe.get("width", 1.0), "neuron": CONVERSION_NEURON, "loss": "mean"}
        return settings if self.twin_of(model) else {}

    def holdout(self, data: str, load: Loader, at_hand: Dataset | None) -> dict[str, Any]:
        """On the same data, both runs hold out the same samples, so that neither has trained on them."""
        named_alike = self.recipe.get("data") == data != IN_MEMORY
        same = named_alike or (at_hand is not None and self._trained_on(data, load, at_hand))
        return {key: value for key, value in flattened(self.recipe).items() if same and key in HOLDOUT_KEYS}

    def _trained_on(self, data: str, load: Loader, at_hand: Dataset) -> bool:
        """Whether this is the run's own data, under whatever name."""
        if not (self.run and (self.run / FACTS).exists()):
            return False
        facts = read_facts(self.run)
        if data == IN_MEMORY:  # It may be readable only once, so it cannot be split anew.
            return at_hand.hashes == facts.hashes
        options = validate(DataOptions, self.recipe["dataset"], str(self.run))
        options = options.as_read_before(facts.readers, facts.orientation)
        # The seed changes no sample, so it is no reason to read again.
        options = options.model_copy(update={"split_seed": at_hand.options.split_seed})
        try:
            alike = at_hand if options == at_hand.options else load(data, options)
        except InputError:  # Other data need not suit that run's options.
            return False
        return alike.content_hash == facts.data_hash

    def oriented(self, options: DataOptions) -> DataOptions:
        """`options`, so that both runs see recordings the same way up."""
        if not (self.run and (self.run / FACTS).exists()):
            return options
        facts = read_facts(self.run)
        return options.as_read_before(CURRENT.number, edition(facts.readers).orientation(facts.orientation))
