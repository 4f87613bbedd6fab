"""Spikes of many values: the audit, which knows nothing of the neuron, against an attack that is written for it.

    python -m benchmarks.foreign.staircases [NEURON ...]

The attack by hand puts an arctan slope on each of the neuron's known thresholds, and detaches the reset. It
runs once for each sharpness and once with the neuron's own gradient, and a sample falls if any step of any run
fools the network.
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from spikeproof.data.sources import load
from spikeproof.nn.surrogates import arctan

EPS, SAMPLES, LEVEL, UPDATES = 0.02, 200, "standard", 300
SHARPNESSES, ATTACK_STEPS = (None, 2.0, 5.0, 12.0, 30.0), 100


class Integer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane: Tensor) -> Tensor:
        ctx.save_for_backward((membrane >= 0) & (membrane <= 4))
        return membrane.clamp(0, 4).round()

    @staticmethod
    def backward(ctx, upstream: Tensor) -> Tensor:
        return upstream * ctx.saved_tensors[0]


def ternary(membrane: Tensor) -> Tensor:
    hard, soft = membrane.sign() * (membrane.abs() >= 0.5), membrane.clamp(-1, 1)
    return (hard - soft).detach() + soft


def clip_floor_shift(membrane: Tensor) -> Tensor:
    scaled = (membrane / 2).clamp(0, 1) * 4 + 0.5
    return (scaled + (scaled.floor() - scaled).detach()) / 2


def four_bits(membrane: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(membrane.relu(), 0.25, 0, 0, 15)


class Neuron(nn.Module):
    """[N·T, ...]. `fire` rises by `gap` at `count` thresholds, which lie `gap` apart from `first` on."""

    def __init__(self, fire: Callable, first: float, gap: float, count: int, steps: int = 1) -> None:
        super().__init__()
        self.fire, self.gap, self.steps = fire, gap, steps
        self.thresholds = [first + gap * level for level in range(count)]
        self.sharpness: float | None = None  # Only the attack by hand sets it.

    def slope(self, membrane: Tensor) -> Tensor:
        return sum(arctan((membrane.detach() - edge) / self.gap, self.sharpness) for edge in self.thresholds)

    def forward(self, currents: Tensor) -> Tensor:
        membrane, outputs = 0.0, []
        for current in currents.unflatten(0, (-1, self.steps)).unbind(1):
            spikes = self.fire(membrane := 0.25 * membrane + current)
            if self.sharpness:
                spikes = spikes.detach() + self.slope(membrane) * (membrane - membrane.detach())
            outputs.append(spikes)
            reset = spikes.detach() if self.sharpness else spikes
            membrane = membrane * (1 - reset.abs()) if self.fire is ternary else membrane - reset
        return torch.stack(outputs, 1).flatten(0, 1)


class MultiSpike(Neuron):
    def __init__(self) -> None:
        from sinabs.layers import IAFSqueeze

        super().__init__(torch.floor, 1.0, 1.0, 8, steps=2)
        self.layer = IAFSqueeze(num_timesteps=self.steps)
        self.own, self.reset_fn = self.layer.surrogate_grad_fn, self.layer.reset_fn

    def forward(self, currents: Tensor) -> Tensor:
        self.layer.v_mem = torch.zeros(0)
        self.layer.surrogate_grad_fn = (lambda v, _: self.slope(v)) if self.sharpness else self.own
        self.layer.reset_fn = lambda s, *state: self.reset_fn(s.detach() if self.sharpness else s, *state)
        return self.layer(currents)


NEURONS: dict[str, Callable[[], Neuron]] = {
    "integer": lambda: Neuron(Integer.apply, 0.5, 1.0, 4),
    "i-lif": lambda: Neuron(Integer.apply, 0.5, 1.0, 4, steps=2),
    "ternary": lambda: Neuron(ternary, -0.5, 1.0, 2, steps=2),
    "sinabs": MultiSpike,
    "qcfs": lambda: Neuron(clip_floor_shift, 0.25, 0.5, 4),
    "fake-quantized": lambda: Neuron(four_bits, 0.125, 0.25, 15),
}


class Network(nn.Module):
    def __init__(self, neuron: Callable[[], Neuron]) -> None:
        super().__init__()
        blocks = [
            (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), neuron()) for a, b in ((1, 6), (6, 12), (12, 24))
        ]
        self.body = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(24 * 4 * 4, 10))
        self.steps = blocks[0][2].steps

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x.repeat_interleave(self.steps, 0)).unflatten(0, (-1, self.steps)).mean(1)


def trained(name: str, x: Tensor, y: Tensor) -> Network:
    torch.manual_seed(0)
    network = Network(NEURONS[name])
    optimizer = torch.optim.Adam(network.parameters(), 7e-3)
    for rows in torch.randint(len(y), (UPDATES, 32)):
        optimizer.zero_grad()
        F.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)


def survivors(network: Network, x: Tensor, y: Tensor, sharpness: float | None) -> Tensor:
    """Ascend the margin with momentum, in steps that shrink."""
    neurons = [module for module in network.modules() if isinstance(module, Neuron)]
    for neuron in neurons:
        neuron.sharpness = sharpness
    rows, point, momentum = torch.arange(len(y)), x.clone(), torch.zeros_like(x)
    for step in range(ATTACK_STEPS):
        leaf, labels = point[rows].requires_grad_(), y[rows, None]
        logits = network(leaf)
        margin = logits.scatter(1, labels, -torch.inf).amax(1) - logits.gather(1, labels)[:, 0]
        momentum[rows] = 0.8 * momentum[rows] + _unit(torch.autograd.grad(margin.sum(), leaf)[0])
        move = EPS * (0.5 - 0.45 * step / ATTACK_STEPS) * _unit(momentum).clamp(-2, 2)
        point = (x + (point + move - x).clamp(-EPS, EPS)).clamp(0, 1)
        rows = rows[logits.argmax(1) == y[rows]]
    for neuron in neurons:
        neuron.sharpness = None
    return torch.zeros(len(y), dtype=torch.bool).index_fill(0, rows, True)


def _unit(x: Tensor) -> Tensor:
    return x / x.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)


def measure(name: str) -> dict:
    data = load("fashion-mini")
    network = trained(name, data.train.take(slice(None)), torch.as_tensor(data.train.labels))
    x, y = data.test.take(slice(SAMPLES)), torch.as_tensor(data.test.labels[:SAMPLES])
    audit = spikeproof.audit(network, x, y, EPS, level=LEVEL, samples=SAMPLES)
    left = torch.stack([survivors(network, x, y, sharpness) for sharpness in SHARPNESSES]).double()
    return {
        "clean": audit.clean.accuracy,
        "pgd7": audit.literature["pgd7"],
        "audited": audit.robust.accuracy,
        "trusted": audit.trusted,
        "layers_found": audit.spiking_layers.found,
        "layers_swapped": audit.spiking_layers.swapped,
        "by_hand": float(left.amin(0).mean()),
        "by_hand_runs": dict(zip(map(str, SHARPNESSES), left.mean(1).tolist(), strict=True)),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or NEURONS:
        print(chosen, row := measure(chosen), flush=True)
        results.update("foreign/staircases", {chosen: row})
