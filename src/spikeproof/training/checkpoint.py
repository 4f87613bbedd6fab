"""The state of a run in training. Its checkpoint is one file, so that the parts cannot disagree after a kill."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.errors import InputError
from spikeproof.ranks import from_every_rank, on_first_rank, rank
from spikeproof.records.atomic import write_text
from spikeproof.records.run import METRICS, WEIGHTS, Epoch
from spikeproof.records.weights import load_weights, read_tensors, write_tensors

TENSORBOARD = "tensorboard"
# Tells our event files from those that another program logs into the same folder.
TENSORBOARD_SUFFIX = ".spikeproof"


class Position(BaseModel):
    """The finished epochs, and how far the next one has come."""

    metrics: list[Epoch] = []
    batches: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0


@dataclass
class TrainingState:
    model: nn.Module
    optimizers: list[Optimizer]
    memory: dict[str, Tensor] = field(default_factory=dict)
    position: Position = field(default_factory=Position)

    def save(self, path: Path) -> None:
        values = {f"model/{key}": tensor for key, tensor in self.model.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, slots in optimizer.state_dict()["state"].items():
                values |= {f"optimizer{number}/{index}/{k}": t for k, t in slots.items() if t is not None}
        own_memory = {key: t.cpu() if isinstance(t, Tensor) else t for key, t in self.memory.items()}
        for number, memory in enumerate(from_every_rank(own_memory)):
            values |= {f"memory{number}/{key}": value for key, value in memory.items()}
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        numbers = _as_json({key: value for key, value in values.items() if key not in tensors})
        position = self.position.model_dump_json()
        on_first_rank(lambda: write_tensors(path, tensors, position=position, numbers=numbers))

    def restore(self, path: Path) -> None:
        tensors, metadata = read_tensors(path)
        tensors |= json.loads(metadata.get("numbers", "{}"))
        load_weights(self.model, _section(tensors, "model"), path)
        for number, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in _section(tensors, f"optimizer{number}").items():
                index, slot = key.split("/", 1)
                state.setdefault(int(index), {})[slot] = tensor
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        device = next(self.model.parameters()).device
        memory = _section(tensors, f"memory{rank()}")
        self.memory = {key: t.to(device) if isinstance(t, Tensor) else t for key, t in memory.items()}
        self.position = Position.model_validate_json(metadata["position"])

    def publish(self, folder: Path, tensorboard: bool) -> None:
        """Write the weights and the metrics. The metrics go last: a run counts as finished once they are complete."""
        metrics, last = self.position.metrics, self.position.metrics[-1]
        write_tensors(folder / WEIGHTS, self.model.state_dict())
        write_text(
            folder / METRICS, "".join(line.model_dump_json(exclude_none=True) + "\n" for line in metrics)
        )
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(
                folder / TENSORBOARD, purge_step=last.epoch, filename_suffix=TENSORBOARD_SUFFIX
            ) as log:
                for name, value in last.model_dump(exclude={"format", "epoch"}, exclude_none=True).items():
                    log.add_scalar(name, value, last.epoch)


def _as_json(values: dict[str, object]) -> str:
    """Counters and the like, which a user's optimizer or defense may keep beside its tensors."""
    for key, value in values.items():
        if not isinstance(value, int | float | str | None):
            raise InputError(
                f"Cannot checkpoint {key}, a {type(value).__name__}. Keep only tensors and numbers in "
                "step.memory and in an optimizer's state."
            )
    return json.dumps(values)


def _section(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}
