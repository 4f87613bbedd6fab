"""The figures of a trained network under results/runs/.

    python -m benchmarks.baselines.check NAME DATA [--parts PART ...] [--device DEVICE]

Fills results/baselines/NAME.json. The parts that the record already has are not measured again, and
an audit that was stopped resumes from its folder under audits/.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from benchmarks.baselines.store import stored
from spikeproof.cli.process import tune_allocator
from spikeproof.devices import choose_device, repeatable_convolutions
from spikeproof.graph import layers, walk
from spikeproof.graph.run import GraphNetwork, run
from spikeproof.models.twin import relu_twin
from spikeproof.opening import open_driven
from spikeproof.records.audit import AuditRecord

AUDITED, BATCH = 1000, 100
# `thorough` takes minutes on each survivor, so it goes group by group.
GROUPS, GROUP_SIZE = 4, 25
THROUGH_THE_TWIN = [f"sa-pgd(steps=50,toward={rank},source=source)" for rank in (1, 2, 3)]


@dataclass
class Baseline:
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float
    device: torch.device
    record_name: str
    part: str

    def audit(self, rows: object = slice(None), **options: object) -> AuditRecord:
        out = Path("audits", self.record_name, self.part)
        return spikeproof.audit(self.model, self.x[rows], self.y[rows], self.eps, out=out, **options).record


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
    survivors = [row for row, right in zip(found.sample_ids, found.correct, strict=True) if right]
    return {
        **found.model_dump(include={"samples", "clean", "robust", "certified", "literature", "trusted"}),
        "device": found.device,
        "doubts": [check.detail for check in found.checks if not check.passed],
        "survivors": " ".join(map(str, survivors)),
    }


def through_the_twin(net: Baseline) -> dict:
    return _broken(net, _survivors(net), attacks=THROUGH_THE_TWIN, source=relu_twin(net.model))


def thorough(group: int, net: Baseline) -> dict:
    rows = _survivors(net)
    shuffled = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return _broken(net, shuffled.split(GROUP_SIZE)[group], level="thorough", seed=1)


def _survivors(net: Baseline) -> Tensor:
    return torch.tensor([int(row) for row in results.read(net.record_name)["standard"]["survivors"].split()])


def _broken(net: Baseline, rows: Tensor, **options: object) -> dict:
    found = net.audit(rows, **options)
    broken = round(found.samples * (1 - found.robust.accuracy))
    return {"samples": found.samples, "broken": broken, "device": found.device}


def parts_of(name: str) -> dict[str, Callable[[Baseline], object]]:
    if name.endswith("certified"):
        return {"test": whole_test_set, "certified": certified, "standard": standard}
    groups = {f"thorough-{group + 1}": partial(thorough, group) for group in range(GROUPS)}
    return {"test": whole_test_set, "standard": standard, "twin": through_the_twin, **groups}


def check(name: str, data: str, parts: list[str] | None, device: torch.device) -> None:
    opened, driven = open_driven(stored(name), data=data, device=device)
    key, test = f"baselines/{name}", driven.dataset.test
    if (trained_on := results.read(key)["data"]) != driven.dataset.name:
        raise SystemExit(f"The record of {name} is for {trained_on}, and {data} is {driven.dataset.name}.")
    x, measures = test.take(slice(None)), parts_of(name)
    for part in parts or measures:
        if part not in results.read(key):
            net = Baseline(opened.model, x, test.labels, results.read(key)["eps"], device, key, part)
            results.update(key, {part: measures[part](net)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.baselines.check", description=__doc__)
    parser.add_argument("name", help="the recipe that trained it")
    parser.add_argument("data", help="where its data set lies")
    parser.add_argument("--parts", nargs="+", help="so that several processes can share the work")
    parser.add_argument("--device")
    given = parser.parse_args()
    tune_allocator()
    check(given.name, given.data, given.parts, choose_device(given.device))
