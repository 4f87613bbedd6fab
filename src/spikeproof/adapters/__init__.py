"""How any model is driven: one call from inputs to logits, with a backward pass that can be swapped.

The audit never calls a model itself. It asks `adapter_for` for an `Adapter`, enters `prepared`, and then
scores with `deployed` and attacks with `forward`. The contexts `swapped`, `straight_through` and
`detached_resets` change the backward pass and never a value. `draw` fixes a randomized model's noise.

driving.py    The way in: from a model, its inputs and the flags to its adapter, and to what its input is.
adapter.py    `Adapter`, which is all that a model of spikeproof's own needs.
modules.py    What a user's model must be, before any of its methods is called.
comparing.py  What counts as logits, and whether they differ between two passes.
squashing.py  The repair for a model that ends in a softmax. It is given to `Adapter.repaired` as a value.
state.py      Starting each pass from a fresh state, and leaving the model with the state that it had.
nir.py        `NirAdapter`, for the graph in a NIR file.
foreign/      `ForeignAdapter`, for models of plain PyTorch, a spiking library or hand-made neurons.

Preparing a foreign model has two stages, and neither changes it. First `foreign/calling/` finds out by trial
which batches it takes and where the logits are, and gives a `Driver`. Then `foreign/probe.py` watches passes
through that driver, and gives the places where it spikes. A pass that needs a gradient runs the same code
while `foreign/backward/` puts the attack's slope on each of those places. For speed, attacks may run on a
copy of that pass, which `foreign/copying/` makes and checks.
"""

from torch import nn

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.adapters.modules import require_module
from spikeproof.adapters.nir import NirAdapter
from spikeproof.adapters.state import has_known_code
from spikeproof.graph.integer.network import IntegerNetwork
from spikeproof.graph.nir.network import NirNetwork
from spikeproof.models.classifier import Classifier
from spikeproof.records.flags import Driving
from spikeproof.records.input import InputSpec


def adapter_for(model: nn.Module, options: Driving | None = None, spec: InputSpec | None = None) -> Adapter:
    """`spec` is needed where the axes of a sample are named. `driving.settle` makes both from a user's data."""
    require_module(model)
    options = options or Driving()
    known = all(type(module).__module__.startswith(("spikeproof.", "torch.")) for module in model.modules())
    built_in = isinstance(model, Classifier | IntegerNetwork | NirNetwork) and known and not options.given
    built_in = built_in and (spec is None or spec.taken == spec.axes)
    if built_in and not any(map(_needs_watching, model.modules())):
        return NirAdapter(model) if isinstance(model, NirNetwork) else Adapter(model)
    adapter = ForeignAdapter(model, options, spec.named_order if spec else None)
    adapter.built_in = built_in
    return adapter


def _needs_watching(module: nn.Module) -> bool:
    """A hook, a replaced `forward` or a quantizer may add steps or state to a built-in model."""
    is_plain = has_known_code(module) and "forward" not in vars(module)
    return not is_plain or any((module._forward_pre_hooks, module._forward_hooks))
