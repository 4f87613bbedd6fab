"""A NIR file as the model of an audit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.errors import InputError
from spikeproof.graph.nir.exporting import spikes_and_logits
from spikeproof.graph.nir.network import NirNetwork


def is_nir(target: str | Path) -> bool:
    return Path(target).suffix.lower() == ".nir" and not Path(target).is_dir()


def split_nir_options(
    target: str | Path, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `NirNetwork` among those of an audit, and the others."""
    others = {key: value for key, value in options.items() if value is not None}
    if not is_nir(target):
        for key in others.keys() & {"dt", "reading"}:
            raise InputError(f"--{key} is for a NIR file, and {target} does not end in .nir. Leave it out.")
        return {}, others
    for key in others.keys() & {"loop", "layout"}:
        raise InputError(f"The audit runs a NIR graph's time steps itself. Leave --{key} out.")
    own: dict[str, Any] = {
        key: others.pop(key) for key in ("reading", "dt", "steps", "reduce", "output") if key in others
    }
    if "encoder" in others:  # The graph then gets a sequence that the adapter has made.
        others |= {"layout": "NT", "steps": own.get("steps")}
    return own, others


class NirAdapter(Adapter):
    """Says how the graph was read, and where spikes stop, which a wrong dt or reading usually causes."""

    model: NirNetwork

    @contextmanager
    def prepared(self, x: Tensor, *arguments: Any, **named: Any) -> Iterator[None]:
        with torch.no_grad():
            spikes, _ = spikes_and_logits(self.model, x.float())
        self.notes = [self.model.description()]
        if silent := [name for name, fired in spikes if not fired.any()]:
            self.notes.append(
                f"The node {silent[0]!r} never fires on the first {len(x)} samples. Check --reading and --dt "
                "against the library that wrote the file. An IF node with r = 1 needs --dt 1."
            )
        with super().prepared(x, *arguments, **named):
            yield
