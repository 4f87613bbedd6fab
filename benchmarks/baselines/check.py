"""The figures of a trained network under results/runs/.

    python -m benchmarks.baselines.check NAME DATA [--device DEVICE]

Writes results/baselines/NAME.json. The parts that the record already has are not measured again.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from spikeproof.cli.process import tune_allocator
from spikeproof.devices import choose_device, repeatable_convolutions
from spikeproof.graph import layers, walk
from spikeproof.graph.run import GraphNetwork, run
from spikeproof.models.twin import relu_twin
from spikeproof.opening import open_driven
from spikeproof.records.audit import AuditRecord
from spikeproof.runs.resolve import resolve

AUDITED, SURVIVORS, BATCH = 1000, 100, 100
THROUGH_THE_TWIN = [f"sa-pgd(steps=50,toward={rank},source=source)" for rank in (1, 2, 3)]


@dataclass
class Baseline:
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float
    device: torch.device
    record: dict

    def audit(self, rows: object = slice(None), **options: object) -> AuditRecord:
        return spikeproof.audit(self.model, self.x[rows], self.y[rows], self.eps, **options).record


def stored(name: str) -> Path:
    folder = results.FOLDER / "runs" / name
    return folder if folder.exists() else folder.with_suffix(".nir")


@torch.no_grad()
@repeatable_convolutions(full_precision=True)
def whole_test_set(net: Baseline) -> dict:
    answers = torch.cat([net.model(x.to(net.device)).argmax(1).cpu() for x in net.x.split(BATCH)])
    some = net.x[:: len(net.x) // BATCH].to(net.device)
    if isinstance(net.model, GraphNetwork):
        graph, values = net.model.graph(some), net.model.values(some)
    else:
        values = run(graph := walk(net.model, some), some)
    fired = [values[n] for n, node in enumerate(graph.nodes) if isinstance(node.layer, layers.Fire)]
    return {
        "samples": len(net.y),
        "clean": int((answers == net.y).sum()) / len(net.y),
        "steps": len(fired[0]),
        "spikes": round(sum(float(spikes.double().sum()) for spikes in fired) / len(some)),
    }


def certified(net: Baseline) -> float:
    return int(spikeproof.certify(net.model, net.x, net.y, net.eps).sum()) / len(net.y)


def standard(net: Baseline) -> dict:
    found = net.audit(samples=AUDITED)
    shares = {key: part.accuracy for key in ("clean", "robust", "certified") if (part := getattr(found, key))}
    survivors = [row for row, right in zip(found.sample_ids, found.correct, strict=True) if right]
    return {
        **found.model_dump(include={"samples", "trusted", "device", "seconds", "literature"}),
        **shares,
        "survivors": " ".join(map(str, survivors)),
    }


def through_the_twin(net: Baseline) -> dict:
    return _broken(net, _survivors(net), attacks=THROUGH_THE_TWIN, source=relu_twin(net.model))


def thorough(net: Baseline) -> dict:
    rows = _survivors(net)
    chosen = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:SURVIVORS]]
    return _broken(net, chosen, level="thorough", seed=1)


def _survivors(net: Baseline) -> Tensor:
    return torch.tensor([int(row) for row in net.record["standard"]["survivors"].split()])


def _broken(net: Baseline, rows: Tensor, **options: object) -> dict:
    found = net.audit(rows, **options)
    broken = round(found.samples * (1 - found.robust.accuracy))
    return {"broken": broken, **found.model_dump(include={"samples", "complete", "seconds"})}


def parts_of(name: str) -> dict[str, Callable[[Baseline], object]]:
    if name.endswith("certified"):
        return {"test": whole_test_set, "certified": certified, "standard": standard}
    return {"test": whole_test_set, "standard": standard, "twin": through_the_twin, "thorough": thorough}


def check(name: str, data: str, device: torch.device) -> None:
    opened, driven = open_driven(stored(name), data=data, device=device)
    key, test = f"baselines/{name}", driven.dataset.test
    record = results.read(key) if results.path(key).exists() else {"data": driven.dataset.name}
    eps = resolve(name, {"data": data}).recipe.eps
    net = Baseline(opened.model, test.take(slice(None)), test.labels, eps, device, record)
    for part, measure in parts_of(name).items():
        if part not in record:
            record[part] = measure(net)
            results.write(key, record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.baselines.check", description=__doc__)
    parser.add_argument("name", help="the recipe that trained it")
    parser.add_argument("data", help="where its data set lies")
    parser.add_argument("--device")
    given = parser.parse_args()
    tune_allocator()
    check(given.name, given.data, choose_device(given.device))
