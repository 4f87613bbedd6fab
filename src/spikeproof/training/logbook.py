"""Publishing a run's weights and metrics after each epoch."""

from importlib.util import find_spec
from pathlib import Path

from spikeproof.errors import InputError
from spikeproof.records import run as files
from spikeproof.records.atomic import write_text
from spikeproof.records.weights import write_tensors
from spikeproof.runs.recipe import Recipe
from spikeproof.training.checkpoint import TrainingState

TENSORBOARD = "tensorboard"
# Tells our event files from those that another program logs into the same folder.
TENSORBOARD_SUFFIX = ".spikeproof"


def check_extras(recipe: Recipe) -> None:
    if recipe.tensorboard and not find_spec("tensorboard"):
        raise InputError("tensorboard = true needs that package. Install it with `pip install tensorboard`.")


def publish(folder: Path, state: TrainingState, recipe: Recipe) -> None:
    """The metrics go last: a run counts as finished once they are complete."""
    metrics = state.position.metrics
    write_tensors(folder / files.WEIGHTS, state.model.state_dict())
    write_text(folder / files.METRICS, "".join(e.model_dump_json(exclude_none=True) + "\n" for e in metrics))
    if recipe.tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(
            folder / TENSORBOARD, purge_step=metrics[-1].epoch, filename_suffix=TENSORBOARD_SUFFIX
        ) as writer:
            for name, value in metrics[-1].model_dump(exclude={"format", "epoch"}, exclude_none=True).items():
                writer.add_scalar(name, value, metrics[-1].epoch)


def describe(line: files.Epoch, epochs: int) -> str:
    gtc = "" if line.gtc is None else f", GTC {line.gtc:.2f}"
    scores = f"loss {line.loss:.3f}, validation accuracy {line.accuracy:.1%}{gtc}"
    return f"epoch {line.epoch}/{epochs}: {scores} ({line.seconds:.1f} s)"
