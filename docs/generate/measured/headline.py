"""The README's figures."""

from statistics import mean

from benchmarks import results
from docs.generate.measured import certified, speed

PAGES = "docs/measurements"


def figures() -> str:
    return "\n".join(f"- {line}" for line in (_certified(), _speed()))


def _certified() -> str:
    mini, fashion, cifar = (
        "{:.1%} (clean {:.1%})".format(
            *(mean(run[key] for run in certified.runs(data)) for key in ("certified", "clean"))
        )
        for data in ("fashion-mini", "fashion-mnist", "cifar10")
    )
    return (
        f"**The recipe `certified`** is [proved robust]({PAGES}/certified.md) on {mini} of `fashion-mini` and "
        f"{fashion} of Fashion-MNIST at ε = 0.1, and on {cifar} of CIFAR-10 (JPEG copy) at ε = 8/255. It has "
        "binary spikes and four time steps."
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
