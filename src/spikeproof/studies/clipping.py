"""The attacks of the STOD authors' code, which clip normalized images to [0, 1].

That code (SNN_STOD, commit 5d2c20f) hands normalized images to torchattacks 3.5.1, which takes them for pixels.
So ε counts in standard deviations, and every value outside [0, 1] is lost, whatever ε is. The result is no small
change to the image, and no audit counts it. A study shows it so that a reader who reruns that code knows what it
does to a figure.
"""

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.models.classifier import Classifier, Normalize
from spikeproof.nn.modes import frozen
from spikeproof.nn.random import fixed_draws

# The paper's PGD has seven steps of 0.01 at ε = 8/255.
STEPS, RELATIVE_STEP = 7, 0.01 / (8 / 255)
BATCH = 64


def clipped_accuracies(model: nn.Module, x: Tensor, y: Tensor, eps: float, seed: int) -> dict[str, float]:
    """The accuracy under the clipping alone, and under FGSM and PGD with it. x: [N, C, H, W] in pixel units."""
    attacks = {"ε = 0": (0.0, 0, 0.0), "FGSM": (eps, 1, eps), "PGD": (eps, STEPS, RELATIVE_STEP * eps)}
    correct = dict.fromkeys(attacks, 0)
    with frozen(model), fixed_draws(model, seed, "clipping", device=x.device):
        for images, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
            for name, settings in attacks.items():
                attacked = clipped_attack(model, images, labels, *settings)
                with torch.no_grad():
                    correct[name] += int((model(attacked).argmax(1) == labels).sum())
    return {name: count / len(y) for name, count in correct.items()}


@torch.enable_grad()
def clipped_attack(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, size: float) -> Tensor:
    """The attacked images, back in pixel units. One step is FGSM, which starts from the unclipped image."""
    normalize = _normalization(model)
    clean = (x - normalize.mean) / normalize.std
    attacked = clean if steps == 1 else (clean + (2 * torch.rand_like(clean) - 1) * eps).clamp(0, 1)
    for _ in range(steps):
        leaf = attacked.detach().requires_grad_()
        loss = nn.functional.cross_entropy(model(leaf * normalize.std + normalize.mean), y)
        moved = attacked + size * torch.autograd.grad(loss, leaf)[0].sign()
        attacked = moved.clamp(clean - eps, clean + eps).clamp(0, 1)
    return attacked * normalize.std + normalize.mean


def _normalization(model: nn.Module) -> Normalize:
    normalize = getattr(model.layers, "normalize", None) if isinstance(model, Classifier) else None
    if not isinstance(normalize, Normalize):
        raise InputError(
            "authors_clipping needs a built-in model, whose normalization is known. Leave it out."
        )
    return normalize
