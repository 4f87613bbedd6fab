"""The neuron modules that a walk takes whole, each as a `Neuron`. No library is imported.

Only these exact classes count. The equations follow snnTorch 1.0.0, SpikingJelly 2.0.0, Norse 1.1.0 and Sinabs
3.1.3, and a walk checks them against the module itself, so another version is either right or refused.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spikeproof.graph import layers
from spikeproof.graph.layers import Layer, NotUnderstood
from spikeproof.nn.step import Neuron, Number, integrator


class Leaf:
    """How one kind of module is called, and what it computes."""

    names: ClassVar[tuple[str, ...]]  # the classes that are understood
    bases: ClassVar[tuple[str, ...]]  # what all of the library's neurons derive from
    surrogate: ClassVar[str | None] = None  # the attribute that turns a distance into spikes
    shuffles_state: ClassVar[bool] = (
        False  # It fills a state of another batch size with rows drawn at random.
    )

    def __init__(self, module: Any) -> None:
        self.module, self.name = module, type(module).__name__

    def neuron(self) -> Neuron:
        raise NotImplementedError

    def require_step(self, device: torch.device) -> None:
        """A surrogate may be anyone's, as long as its forward pass is the step from 0 to 1."""
        if self.surrogate:
            sizes = (10.0 ** torch.arange(-12.0, 13.0, 2)).to(device)
            below, above = getattr(self.module, self.surrogate)(torch.stack([-sizes, sizes]))
            _refuse_if(below.any() or (above != 1).any(), f"a {self.surrogate} whose forward pass is no step")

    def around(self) -> tuple[Layer | None, Layer | None]:
        """What the module computes before its neurons, and after them."""
        return None, None

    @property
    def takes_one_step(self) -> bool:
        return False

    def as_steps(self, x: Tensor) -> Tensor:
        """An input or an output as [T, N, ...]."""
        return x[None] if self.takes_one_step else x

    def state_before(self, given: Sequence[Any]) -> Sequence[Any]:
        """The state that a call starts from. `given` are the arguments after the input."""
        return ()

    def is_fresh(self, state: Sequence[Any], step: Tensor) -> bool:
        """Whether a call on a `step` [N, ...] starts as the `Neuron` does."""
        return not any(part.any() for part in state if part.shape[1:] == step.shape[1:])

    def results(self, returned: Any) -> tuple[Tensor, Sequence[Tensor]]:
        """The output of a call, and the state that it leaves."""
        return returned, self.state_before(())

    @property
    def membrane_part(self) -> int | None:
        """Which part of the state is the membrane before its reset, if any is."""
        return None

    def layer(self, neuron: Neuron, steps: int) -> layers.NeuronLayer:
        """What gives the module's output."""
        return (layers.Fire if neuron.most_spikes else layers.Integrate)(neuron, steps)

    def respond(self, x: Tensor) -> Tensor:
        """The outputs [T, N, ...] from a fresh state. It may rebind the module's attributes."""
        if not self.takes_one_step:
            return self.results(self.module(x))[0]
        return torch.stack([self.results(self.module(step))[0] for step in x])


class _Own(Leaf):
    names = bases = ("LIF",)

    def neuron(self) -> Neuron:
        if any(isinstance(number, Tensor) for number in self.module.neuron):
            raise NotUnderstood("has a tensor for its leak, threshold or initial membrane; give it numbers")
        return self.module.neuron


class _SnnTorch(Leaf):
    names, bases = ("Leaky", "Synaptic"), ("SpikingNeuron", "LeakyParallel")
    surrogate, takes_one_step = "spike_grad", True

    def neuron(self) -> Neuron:
        module, threshold = self.module, _number(self.module.threshold)
        _refuse_if(module.inhibition, "inhibition")
        _refuse_if(module.state_quant, "state_quant")
        _refuse_if((threshold < 0).any(), "a negative threshold")
        # The module chooses its reset when it is built, and reads the setting again only without a delay.
        resets = [module._base_sub, module._base_zero, module._base_int]
        _refuse_if(module.state_function not in resets, "a state_function of its own")
        kind = resets.index(module.state_function)
        _refuse_if(not module.reset_delay and kind != module.reset_mechanism_val, "a changed reset_mechanism")
        synapse = integrator(_number(module.alpha).clamp(0, 1)) if self.name == "Synaptic" else None
        neuron = Neuron(_number(module.beta).clamp(0, 1), threshold, strict=True, synapse=synapse)
        if kind == 0:
            return neuron._replace(timing="late" if module.reset_delay else "withheld")
        if kind == 1:
            return neuron._replace(
                hard_reset=True, timing="late" if synapse and module.reset_delay else "at once"
            )
        return neuron._replace(reset_value=0.0)

    def around(self) -> tuple[Layer | None, Layer | None]:
        factor = self.module.graded_spikes_factor
        _refuse_if(not self.module.reset_delay and (factor == 0).any(), "a graded_spikes_factor of 0")
        graded = isinstance(factor, nn.Parameter) or (factor != 1).any()
        return None, layers.Affine(_number(factor)) if graded else None

    def state_before(self, given: Sequence[Any]) -> Sequence[Any]:
        held = [self.module.syn, self.module.mem] if self.name == "Synaptic" else [self.module.mem]
        return [
            own if part is None else part for own, part in zip(held, given or [None] * len(held), strict=True)
        ]

    def is_fresh(self, state: Sequence[Any], step: Tensor) -> bool:
        return not any(part.any() for part in state if part.shape == step.shape)

    def results(self, returned: Any) -> tuple[Tensor, Sequence[Tensor]]:
        return super().results(returned[0] if isinstance(returned, tuple) else returned)

    @property
    def membrane_part(self) -> int | None:
        before_reset = self.module.reset_delay or self.module.reset_mechanism_val == 2
        return int(self.name == "Synaptic") if before_reset else None

    def respond(self, x: Tensor) -> Tensor:
        self.module.reset_mem()
        return super().respond(x)


class _SpikingJelly(Leaf):
    names, bases = ("IFNode", "LIFNode", "ParametricLIFNode"), ("BaseNode", "SimpleBaseNode")
    surrogate = "surrogate_function"

    def neuron(self) -> Neuron:
        module, rest = self.module, self.module.v_reset or 0.0
        _refuse_if(getattr(module, "_neuron_precision", None) is not None, "a neuron precision")
        neuron = Neuron(1.0, module.v_threshold, module.v_reset is not None, rest, reset_value=rest or None)
        if self.name != "IFNode":
            decay = 1 / module.tau if self.name == "LIFNode" else module.w.sigmoid()
            gain = decay if module.decay_input else 1.0
            neuron = neuron._replace(leak=1 - decay, gain=gain, drift=decay * rest if rest else 0.0)
        return neuron._replace(threshold=1.0, most_spikes=0) if self.membrane_part == 0 else neuron

    @property
    def takes_one_step(self) -> bool:
        return getattr(self.module, "step_mode", "s") == "s"

    def state_before(self, given: Sequence[Any]) -> Sequence[Any]:
        return [self.module.v]

    def is_fresh(self, state: Sequence[Any], step: Tensor) -> bool:
        membrane = torch.as_tensor(state[0])
        return membrane.shape not in ((), step.shape) or bool(
            (membrane == (self.module.v_reset or 0.0)).all()
        )

    @property
    def membrane_part(self) -> int | None:
        """An infinite threshold is this library's way to make a readout."""
        return 0 if self.module.v_threshold == math.inf else None

    def layer(self, neuron: Neuron, steps: int) -> layers.NeuronLayer:
        return layers.Fire(neuron, steps)

    def respond(self, x: Tensor) -> Tensor:
        self.module.v = self.module.v_reset or 0.0
        return super().respond(x)


class _Norse(Leaf):
    names = ("LIFBoxCell", "LIFCell", "LIF", "LIBoxCell", "LICell", "LI", "LILinearCell")
    bases = ("SNNCell", "SNN", "SNNRecurrentCell", "SNNRecurrent", "LILinearCell")

    def neuron(self) -> Neuron:
        module, p, kind = self.module, self.module.p, self.name.removesuffix("Cell")
        if kind != "LILinear":
            step = f"{kind.lower().replace('box', '_box')}_feed_forward_step"
            _refuse_if(
                getattr(module.activation, "__name__", "") != step,
                "the method adjoint, or its own activation",
            )
            _refuse_if(module.state_fallback != module.initial_state, "a state_fallback of its own")
        decay, rest = module.dt * _number(p.tau_mem_inv), _number(p.v_leak)
        synapse = None if "Box" in kind else integrator(1 - module.dt * _number(p.tau_syn_inv))
        neuron = integrator(1 - decay, decay, decay * rest, rest)._replace(synapse=synapse)
        if not kind.startswith("LIF"):
            return neuron
        reset = p.reset_method.__name__ if hasattr(p, "reset_method") and kind == "LIFBox" else "reset_value"
        _refuse_if(reset not in ("reset_value", "reset_subtract"), f"the reset_method {reset}")
        _refuse_if(
            p.method not in ("super", "triangle", "tanh", "circ", "heaviside", "heavi_erfc"),
            f"the method {p.method}",
        )
        neuron = neuron._replace(threshold=_number(p.v_th), strict=True, most_spikes=1)
        return (
            neuron._replace(hard_reset=True, reset_value=_number(p.v_reset))
            if reset == "reset_value"
            else neuron
        )

    def around(self) -> tuple[Layer | None, Layer | None]:
        return layers.Linear(self.module.input_weights, None) if self.name == "LILinearCell" else None, None

    @property
    def takes_one_step(self) -> bool:
        return self.name.endswith("Cell")

    def state_before(self, given: Sequence[Any]) -> Sequence[Any]:
        return given[0] or ()

    def is_fresh(self, state: Sequence[Any], step: Tensor) -> bool:
        return not state or bool(
            (state[0] == self.module.p.v_leak).all() and not any(map(Tensor.any, state[1:]))
        )

    def results(self, returned: Any) -> tuple[Tensor, Sequence[Tensor]]:
        return returned[0], () if getattr(self.module, "record_states", False) else returned[1]

    @property
    def membrane_part(self) -> int | None:
        return None if self.name.startswith("LIF") else 0

    def respond(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for part in x if self.takes_one_step else [x]:
            output, state = self.module(part, state)
            outputs.append(self.as_steps(output))
        return torch.cat(outputs)


class _Sinabs(Leaf):
    names = ("IAF", "LIF", "ExpLeak", "IAFSqueeze", "LIFSqueeze", "ExpLeakSqueeze")
    bases, shuffles_state = ("StatefulLayer",), True

    def neuron(self) -> Neuron:
        module, floor = self.module, self.module.min_v_mem
        leak = 1.0 if self.name.startswith("IAF") else module.alpha_mem_calculated
        synapse = None if (share := module.alpha_syn_calculated) is None else integrator(share, share)
        neuron = integrator(leak, 1 - leak if module.norm_input else 1.0)
        neuron = neuron._replace(synapse=synapse, floor=None if floor is None else _number(floor))
        if module.spike_fn is None:
            return neuron
        fires, reset = (_class_from("sinabs", part) for part in (module.spike_fn, module.reset_fn))
        _refuse_if(fires not in ("SingleSpike", "MultiSpike", "MaxSpike"), "a spike_fn of its own")
        _refuse_if(reset not in ("MembraneSubtract", "MembraneReset"), "a reset_fn of its own")
        most = 1 if fires == "SingleSpike" else getattr(module.spike_fn, "max_num_spikes_per_bin", None)
        threshold = _number(module.spike_threshold)
        _refuse_if(
            fires != "SingleSpike" and (threshold <= 0).any(), "a spike_threshold that is not positive"
        )
        neuron = neuron._replace(threshold=threshold, most_spikes=math.inf if most is None else most)
        if reset == "MembraneSubtract":
            return neuron._replace(reset_value=module.reset_fn.subtract_value)
        if value := module.reset_fn.reset_value:
            # Sinabs adds this value after every step, whether the neuron fired or not.
            floor = None if neuron.floor is None else neuron.floor - value
            neuron = neuron._replace(initial=-value, drift=leak * value, floor=floor)
        return neuron._replace(hard_reset=True)

    def as_steps(self, x: Tensor) -> Tensor:
        if self.name.endswith("Squeeze"):
            x = x.reshape(self.module.batch_size, self.module.num_timesteps, *x.shape[1:])
        return x.transpose(0, 1)

    def state_before(self, given: Sequence[Any]) -> Sequence[Any]:
        return list(self.module.buffers(recurse=False))

    def respond(self, x: Tensor) -> Tensor:
        self.module.init_state_with_shape(x.shape[1:])
        unsqueezed = type(self.module).__mro__[self.name.endswith("Squeeze")]
        return unsqueezed.forward(self.module, x.transpose(0, 1)).transpose(0, 1)  # type: ignore[attr-defined]


LIBRARIES: dict[str, type[Leaf]] = {
    "spikeproof": _Own,
    "snntorch": _SnnTorch,
    "spikingjelly": _SpikingJelly,
    "norse": _Norse,
    "sinabs": _Sinabs,
}


def leaf_of(module: nn.Module) -> Leaf | None:
    """None for a module that is no library's neuron. One that is, but is not understood, raises `NotUnderstood`."""
    for library, kind in LIBRARIES.items():
        lineage = [_class_from(library, cls) for cls in type(module).__mro__]
        if lineage[0] in kind.names:
            if any(callable(getattr(type(module), key, None)) for key in vars(module)):
                raise NotUnderstood("has had one of its methods replaced; use the class as it is")
            return kind(module)
        if set(lineage) & set(kind.bases):
            raise NotUnderstood(
                f"is a neuron with dynamics of its own; there are bounds for {library}'s {', '.join(kind.names)}, "
                "and not for other neurons or for subclasses"
            )
    return None


def _class_from(library: str, thing: Any) -> str | None:
    """The name of a class, or of an object's class, if that very class is the library's."""
    cls = thing if isinstance(thing, type) else type(thing)
    defined = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return cls.__name__ if defined and cls.__module__.partition(".")[0] == library else None


def _number(value: Number) -> Tensor:
    return (
        value if isinstance(value, Tensor) and value.is_floating_point() else torch.as_tensor(value).float()
    )


def _refuse_if(found: Any, setting: str) -> None:
    if found:
        raise NotUnderstood(f"has {setting}, for which there are no bounds; build it without")
