"""The README's figures."""

from statistics import mean

from benchmarks import results
from docs.generate.measured import attacks, certified, speed

PAGES = "docs/measurements"


def figures() -> str:
    return "\n".join(f"- {line}" for line in (_robust(), _chip(), _certified(), _audit(), _speed()))


def _robust() -> str:
    record = results.read("baselines/cifar10-robust")
    audit, test = record["standard"], record["test"]
    return (
        f"**The recipe `cifar10-robust`** [keeps {audit['robust']['accuracy']:.1%}]({PAGES}/baselines.md) of "
        f"{audit['samples']:,} images of {record['data']} under a `standard` audit at ε = 8/255, with "
        f"{test['clean']:.1%} clean. It has binary spikes, {test['steps']} steps and no noise."
    )


def _chip() -> str:
    order, jitter = (results.read("chip/sensors")[task] for task in ("any-order", "jitter-long"))
    return (
        f"**The 8-bit recipe `speck`** is [proved right]({PAGES}/chip.md) on {order['certified']:.0%} of "
        f"{order['samples']} N-MNIST test recordings for any order of events. Trained longer, and for "
        f"5 ms of jitter too, it is proved on {jitter['certified']:.0%}."
    )


def _certified() -> str:
    proved, clean = (
        mean(run[key] for run in certified.runs("fashion-mini")) for key in ("certified", "clean")
    )
    return (
        f"**The recipe `certified`** is [proved robust]({PAGES}/certified.md) on {proved:.1%} of `fashion-mini` at "
        f"ε = 0.1, with {clean:.1%} clean."
    )


def _audit() -> str:
    networks = [network for family in results.read("audit/truth").values() for network in family.values()]
    above, samples = sum(map(attacks.excess, networks)), sum(network["samples"] for network in networks)
    return (
        f"**A `standard` audit** lies [{100 * above / samples:.1f} points above the exact figure]({PAGES}/attacks.md) "
        f"on {len(networks)} small spiking networks, and at most {max(map(attacks.excess, networks)):.0f} sample in "
        f"{networks[0]['samples']} on any."
    )


def _speed() -> str:
    def lead(times: dict[str, float]) -> str:
        best = min(ms for side, ms in times.items() if side.startswith("spikingjelly"))
        return f"{best / times['spikeproof']:.1f}×"

    cpu = results.read("speed/cpu")
    small, large = (lead(cpu[f"training/{name}/tuned"]["ms"]) for name in speed.NETWORKS)
    peaks = [peak for name in speed.NETWORKS for peak in cpu[f"memory/{name}/tuned"]["mib"].values()]
    shares = sorted(peak["spikeproof"] / peak["spikingjelly"] for peak in peaks)
    return (
        f"**A training step** on a CPU is [{small} as fast]({PAGES}/speed.md) as SpikingJelly's best for the small "
        f"spiking convnet, and {large} for VGG-11. It needs {shares[0]:.0%} to {shares[-1]:.0%} of the memory."
    )
