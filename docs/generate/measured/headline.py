"""The README's figures."""

from benchmarks import results
from docs.generate.measured import robust, speed, studies

PAGES = "docs/measurements"


def figures() -> str:
    return "\n".join(f"- {line}" for line in (_audit(), _speed(), _robust()))


def _audit() -> str:
    networks = results.read("attacks/standard")["networks"]
    gains = {
        n: 100 * (of["pyautoattack"]["accuracy"] - of["standard"]["accuracy"]) for n, of in networks.items()
    }
    relu = [name for name in networks if "relu" in name]
    spiking = sorted(gain for name, gain in gains.items() if name not in relu)
    ours, theirs = (
        sum(networks[name][side]["seconds"] for name in relu) for side in ("standard", "pyautoattack")
    )
    assert all(abs(gains[name]) < 0.5 for name in relu), "The sentence below no longer holds."
    return (
        f"**The audit** [matches AutoAttack]({PAGES}/attacks.md) on small ReLU networks in {ours / theirs:.0%} of "
        f"its time. On spiking ones it takes away {spiking[0]:.0f} to {spiking[-1]:.0f} points more."
    )


def _speed() -> str:
    def lead(times: dict[str, float]) -> str:
        best = min(ms for side, ms in times.items() if side.startswith("spikingjelly"))
        return f"{best / times['spikeproof']:.2f}×"

    cpu, gpu = results.read("speed/cpu"), results.read("speed/gpu")
    small, large = (
        (lead(cpu[f"training/{name}/tuned"]["ms"]), lead(gpu[name]["training"])) for name in speed.NETWORKS
    )
    peaks = [peak for name in speed.NETWORKS for peak in cpu[f"memory/{name}/tuned"]["mib"].values()]
    shares = sorted(peak["spikeproof"] / peak["spikingjelly"] for peak in peaks)
    return (
        f"**A training step** of the small spiking convnet is [{small[0]} as fast]({PAGES}/speed.md) as "
        f"SpikingJelly's best on a CPU, and {small[1]} on an H100. For VGG-11 the figures are {large[0]} and "
        f"{large[1]}. It needs {shares[0]:.0%} to {shares[-1]:.0%} of the memory."
    )


def _robust() -> str:
    (fashion_twin, fashion), (cifar_twin, cifar) = (
        [robust.over_seeds(row, "audited") for row in part.rows[:2]]
        for part in studies.read("robust-recipe", "paper").tables
    )
    return (
        f"**The [robust recipe]({PAGES}/robust-recipe.md)** keeps {fashion:.1%} under the audit on `fashion-mini` "
        f"(ε = 0.1) and {cifar:.1%} on CIFAR-10 (JPEG copy, ε = 8/255), at four time steps. Its ReLU twin keeps "
        f"{fashion_twin:.1%} and {cifar_twin:.1%}. It is randomized, and keeps less if the attacker may retry."
    )
