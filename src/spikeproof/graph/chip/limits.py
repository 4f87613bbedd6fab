"""Whether a network fits on Speck. The numbers are from `docs/speck` and `chips/dynapcnn.py` in Sinabs 3.1."""

from collections.abc import Iterator, Sequence

from scipy.optimize import linear_sum_assignment

from spikeproof.graph.chip.core import Core

# Of each of the nine cores, in units of 1,024 entries.
WEIGHT_MEMORY = (16, 16, 16, 32, 32, 64, 64, 16, 16)
NEURON_MEMORY = (64, 64, 64, 32, 32, 16, 16, 16, 16)
LARGEST_INPUT, LARGEST_OUTPUT, LARGEST_KERNEL, MOST_CHANNELS, MOST_PADDING = 128, 64, 16, 1024, 7
STRIDES, POOLS = (1, 2, 4, 8), (1, 2, 4)


def misfit(cores: Sequence[Core]) -> str | None:
    """The first reason why the chip cannot hold these cores."""
    for core in cores:
        for reason in _misfits(core):
            return f"{core.name} {reason}."
    too_small = [[not _holds(place, core) for place in range(len(WEIGHT_MEMORY))] for core in cores]
    placed = zip(*linear_sum_assignment(too_small), strict=True)
    if sum(not too_small[layer][place] for layer, place in placed) < len(cores):
        return f"Its {len(cores)} layers cannot each have one of the nine cores with enough memory."
    return None


def memory(core: Core) -> tuple[int, int]:
    """The entries that its weights and its neurons take. Addresses round some sizes up to a power of two."""
    (channels, height, width), (_, inputs, *kernel) = core.neurons, core.weight.shape
    return inputs * _ceiling(kernel[0] * kernel[1]) * _ceiling(channels), channels * _ceiling(
        height
    ) * _ceiling(width)


def _misfits(core: Core) -> Iterator[str]:
    (channels, *sides), (height, width) = core.neurons, core.weight.shape[2:]
    if height != width or height > LARGEST_KERNEL:
        yield f"needs a kernel of {height}×{width}, and a core takes squares of up to {LARGEST_KERNEL}"
    if max(core.inputs[1:]) > LARGEST_INPUT or max(sides) > LARGEST_OUTPUT:
        yield f"maps {list(core.inputs)} to {list(core.neurons)}, and sides end at {LARGEST_INPUT} and {LARGEST_OUTPUT}"
    if max(channels, core.inputs[0]) > MOST_CHANNELS:
        yield f"has more than {MOST_CHANNELS} channels"
    if not set(core.stride) <= set(STRIDES) or max(core.padding) > MOST_PADDING or core.pool not in POOLS:
        yield f"needs a stride in {STRIDES}, a padding of up to {MOST_PADDING}, and pooling by one of {POOLS}"
    if not any(_holds(place, core) for place in range(len(WEIGHT_MEMORY))):
        yield "needs memory for {:,} weights and {:,} neurons, which no core has".format(*memory(core))


def _holds(place: int, core: Core) -> bool:
    weights, neurons = memory(core)
    return weights <= 1024 * WEIGHT_MEMORY[place] and neurons <= 1024 * NEURON_MEMORY[place]


def _ceiling(size: int) -> int:
    return 1 << (size - 1).bit_length()
