"""The flags that say how a user's own model is built and driven. Every command that takes one shares them."""

from functools import partial
from pathlib import Path

from spikeproof.cli.options import CODE, flag

_flag = partial(flag, rich_help_panel="Your own model")

MODEL_FLAGS = [
    _flag("weights", Path, "Its checkpoint."),
    _flag("weights_key", str, "Which set of weights in the checkpoint, as in model_ema."),
    _flag("arguments", list[str], "KEY=VALUE for the factory. Repeat for several.", "--arg"),
    _flag(
        "range", str, "LOW,HIGH: the values that an input may hold, if it is no image. By channel: -1,1:0,5."
    ),
    _flag("axes", str, "A sample's axes, as in HWC, CHWT or FT. HWC:CHW gives the data's, then the model's."),
    _flag("classes", str, "The number of the model's classes or their names, if the data lacks some."),
    _flag("loop", str, "Who runs the time loop: model, or audit (one call per step)."),
    _flag(
        "layout",
        str,
        "It takes a sequence: TN for (T, N, ...), NT for (N, T, ...), or folded as 'T*N' or 'N*T'.",
    ),
    _flag("steps", int, "Time steps per image, with --loop audit, --layout or a NIR file."),
    _flag("encoder", str, "Turn the input into spikes over --steps: poisson or latency."),
    _flag("input_shape", str, "Reshape each sample or step, as in 784 or 28,28."),
    _flag("output", str, "Position or key of the logits among its outputs."),
    _flag(
        "reduce",
        str,
        "How steps become logits: mean (the default), sum, last, max, or first for the output that fires first.",
    ),
    _flag("population", bool, "Each class has a group of neighbouring outputs."),
    _flag("mean", str, "Subtracted from the input, per channel: 0.485,0.456,0.406."),
    _flag("std", str, "The input is divided by it, per channel: 0.229,0.224,0.225."),
    _flag("spike", list[str], "A step function, class or submodule that was missed."),
]
# For a command that opens a trained model of any kind.
TARGET_FLAGS = [
    _flag(
        "reading",
        str,
        "How a NIR file is run: nir (the default), subtract, multiples, or a library such as snntorch.",
    ),
    _flag("dt", float, "Seconds per step of a NIR file. Default: the reading's."),
    flag("settings", list[str], "An inference setting, as in stod.kernels=false.", "--set"),
    CODE,
    *MODEL_FLAGS,
]
