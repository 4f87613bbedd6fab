"""Spikes as research code writes them. Each maps a membrane to spikes at threshold 1."""

import torch
from torch import nn

from tests.adapters.kit import LEAK, STEPS, Layers

THRESHOLD = 1.0


class Rectangle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return membrane.gt(THRESHOLD).float()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ((ctx.saved_tensors[0] - THRESHOLD).abs() < 0.5)


class WithArguments(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane, threshold, sharpness):
        ctx.slope = sharpness / (1 + (membrane - threshold).abs()) ** 2
        return (membrane / threshold >= 1).to(membrane)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.slope, None, None


class NewStyle(torch.autograd.Function):
    @staticmethod
    def forward(sharpness, distance):
        return torch.heaviside(distance, torch.ones(()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.sharpness = inputs[0]

    @staticmethod
    def backward(ctx, upstream):
        return None, upstream * ctx.sharpness


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, distance):
        return torch.from_numpy(distance.detach().numpy() > 0).float()


class WholeNeuron(torch.autograd.Function):
    """All steps in one call, with no path through time."""

    @staticmethod
    def forward(ctx, currents):
        membrane, spikes = 0, []
        for current in currents:
            membrane = LEAK * membrane + current
            spikes.append((membrane >= 1).float())
            membrane = membrane * (1 - spikes[-1])
        return torch.stack(spikes)

    @staticmethod
    def backward(ctx, upstream):
        return upstream


bound_at_import = Rectangle.apply


def idiom(membrane):
    soft = torch.sigmoid(4 * (membrane - 1))
    return ((membrane >= 1).float() - soft).detach() + soft


def idiom_reordered(membrane):
    hard, soft = (membrane.detach() > 1).to(membrane.dtype), (membrane - 0.5).clamp(0, 1)
    return hard + soft - soft.detach()


def idiom_without_grad(membrane):
    with torch.no_grad():
        hard = torch.where(membrane < 1, 0.0, 1.0)
    return hard - torch.tanh(membrane - 1).detach() + torch.tanh(membrane - 1)


def assigned(membrane):
    spikes = torch.zeros_like(membrane)
    spikes[membrane >= 1] = 1
    return spikes


def rounded_sigmoid(membrane):
    soft = torch.sigmoid(membrane - 1)
    return soft + (soft.round() - soft).detach()


def in_numpy(membrane):
    return torch.from_numpy((membrane.detach().numpy() >= 1).astype("float32"))


SPIKES = {
    "global threshold": lambda membrane: Rectangle.apply(membrane),
    "bound at import": bound_at_import,
    "number arguments": lambda membrane: WithArguments.apply(membrane, 1.0, 5.0),
    "tensor arguments": lambda membrane: WithArguments.apply(
        membrane, torch.ones_like(membrane), torch.tensor(1.0)
    ),
    "new style": lambda membrane: NewStyle.apply(0.3, membrane - 1),
    "no backward": lambda membrane: NoBackward.apply(membrane - 1),
    "idiom": idiom,
    "idiom reordered": idiom_reordered,
    "idiom without grad": idiom_without_grad,
    "comparison": lambda membrane: (membrane > 1).float(),
    "where": lambda membrane: torch.where(membrane >= 1, 1.0, 0.0),
    "assigned": assigned,
    "rounded sigmoid": rounded_sigmoid,
    "behind a ReLU": lambda membrane: (membrane - 1).relu().sign(),
}
if torch.__version__ >= "2.13":  # 2.11 takes no keywords.
    SPIKES["by keyword"] = lambda membrane: NewStyle.apply(0.3, distance=membrane - 1)


class Stateful(nn.Module):
    """Keeps its membrane, and counts on the training loop to clear it."""

    def __init__(self):
        super().__init__()
        self.membrane = 0.0

    def forward(self, current):
        self.membrane = LEAK * self.membrane + current
        spikes = bound_at_import(self.membrane)
        self.membrane = self.membrane * (1 - spikes)
        return spikes


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class OneStep(Layers):
    """For the audit's time loop. `neuron` builds a module from currents to spikes."""

    def __init__(self, neuron):
        super().__init__()
        self.one, self.two = neuron(), neuron()
        self.eval()

    def forward(self, x):
        return self.head(self.two(self.second(self.one(self.first(x)))))


class Sequence(Layers):
    """[T, N, ...] in and out."""

    def __init__(self, neuron):
        super().__init__()
        self.one, self.two = neuron(), neuron()
        self.eval()

    def forward(self, x):
        currents = self.first(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return self.head(self.two(self.second(self.one(currents))))


class AllAtOnce(Layers):
    """Neurons without a reset, which fire for all steps in one call on a tensor laid out as `layout` says."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def fire(self, currents):
        membranes = currents.cumsum(0) / 2
        if self.layout == "N,...":
            return torch.stack([bound_at_import(membrane) for membrane in membranes])
        laid_out = membranes.transpose(0, 1) if self.layout[0] == "N" else membranes
        spikes = bound_at_import(laid_out.flatten(0, 1) if "*" in self.layout else laid_out).view_as(laid_out)
        return spikes.transpose(0, 1) if self.layout[0] == "N" else spikes

    def forward(self, x):
        spikes = self.fire(self.first(x).repeat(STEPS, 1, 1, 1, 1))
        return self.head(self.fire(self.second(spikes))).mean(0)
