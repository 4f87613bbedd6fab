"""What each self-check in an audit's record stands for. The report and the manual both read this table."""

from typing import NamedTuple


class CheckMeaning(NamedTuple):
    fails_if: str
    response: str


FALLS_BACK = "It falls back on attacks that need no backward pass."
UNTRUSTED = "It withholds its trust."
TRAINING_SAMPLES = "training-samples"
# With one of these in doubt, even a proof may be about something else than the user means.
ABOUT_THE_SAMPLES = (TRAINING_SAMPLES, "classes", "scale")

CHECKS = {
    "single-step": CheckMeaning(
        "FGSM leaves fewer samples than the iterative attacks do, by more than one point.", FALLS_BACK
    ),
    "black-box": CheckMeaning(
        "Queries and transfer attacks break more than three points beyond the gradient attacks, or the queries "
        "come clearly nearer than they did to breaking most of the samples that they try.",
        FALLS_BACK,
    ),
    "larger-budget": CheckMeaning("The same attack gets no further at four times ε.", FALLS_BACK),
    "unbounded": CheckMeaning("A sample survives although any input in range is allowed.", FALLS_BACK),
    "random-sampling": CheckMeaning(
        "Random inputs break more than one point beyond the gradient attacks.", FALLS_BACK
    ),
    "random-orders": CheckMeaning("Under `--asynchronous`, a random order breaks a survivor.", UNTRUSTED),
    "gradients": CheckMeaning(
        "Gradients are zero or not finite, at the clean inputs or at most steps of every attack.",
        "It passes gradients straight through rounding, `detach` and the like, or else falls back.",
    ),
    "convergence": CheckMeaning(
        "Another 100 steps, for survivors whose loss was still rising, break more than one point.",
        "It takes 400 more steps, and then 1,000.",
    ),
    "far-survivors": CheckMeaning(
        "A long run breaks one of the few survivors that it takes although they look far from falling.",
        "It gives that run to every survivor.",
    ),
    "draws": CheckMeaning(
        "The last increase in draws per gradient broke more than three points.",
        "It takes four times as many draws, up to twice.",
    ),
    "logits": CheckMeaning(
        "The model's outputs are probabilities, or are squashed.",
        "It attacks the values before the softmax or tanh, or their logarithms.",
    ),
    "state": CheckMeaning(
        "The logits depend on earlier calls.", "It resets the state itself, and withholds its trust."
    ),
    "batch-companions": CheckMeaning(
        "A sample's logits depend on the rest of its batch, on the batch's size or on its place in it.",
        UNTRUSTED,
    ),
    "classes": CheckMeaning(
        "The model's outputs predict the labels better in groups, or under other numbers.", UNTRUSTED
    ),
    "scale": CheckMeaning(
        "The inputs were divided by 255, and the model is clearly more accurate without that.", UNTRUSTED
    ),
    TRAINING_SAMPLES: CheckMeaning("Most test samples are, or may be, training samples.", UNTRUSTED),
    "spiking-layers": CheckMeaning(
        "The backward pass of a spiking layer cannot be swapped.",
        "It withholds its trust, unless that layer encodes each entry alone.",
    ),
    "certificate": CheckMeaning(
        "An attack breaks a sample that was certified.", "It voids the certificate, and withholds its trust."
    ),
    "time-limit": CheckMeaning(
        "The time of `--minutes` runs out before the last attack or check.",
        "It saves what it has found, withholds its trust, and goes on when it is given more time.",
    ),
    "named-attacks": CheckMeaning(
        "Only the attacks of `--attacks` ran, and a sample survived them.",
        "It shows how many of 16 survivors a short attack breaks, and withholds its trust.",
    ),
}
