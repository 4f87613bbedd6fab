"""Running the sweeps of a stress test.

Each simulated device is shown its own share of the samples, so that a point costs one pass over them however many
devices there are. The same devices and shares serve every strength, which keeps a curve smooth.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from statistics import mean

import torch
from torch import Tensor

from spikeproof import progress, seeds
from spikeproof.adapters.driving import Driven
from spikeproof.auditing.checks import predictions
from spikeproof.auditing.setup.samples import Samples
from spikeproof.conditions.catalog import CONDITIONS, disturbed, faults_of
from spikeproof.conditions.sensor import Sensor
from spikeproof.data.sampling import spread
from spikeproof.devices import repeatable_convolutions
from spikeproof.errors import InputError
from spikeproof.records.audit import Subject
from spikeproof.records.intervals import over_devices, wilson
from spikeproof.records.stress import StressPoint, StressRecord, Sweep
from spikeproof.stressing.chips import Chips
from spikeproof.stressing.plan import Planned, StressOptions

DEVICES = 10
TRIAL_SAMPLES = 8


def measure(
    driven: Driven,
    samples: Samples,
    plan: Mapping[str, Planned],
    options: StressOptions,
    subject: Subject,
    notes: Sequence[str] = (),
) -> StressRecord:
    adapter, (x, y, places), started = driven.adapter, samples, time.perf_counter()
    if len(y) < 2:
        raise InputError("An interval over devices needs at least two samples.")
    with repeatable_convolutions(full_precision=True), driven.prepared(options.batch_size), torch.no_grad():
        few = x[spread(len(y), min(TRIAL_SAMPLES, options.batch_size))].to(adapter.device)
        classes = len(driven.dataset.classes)
        predictions.refuse_missing_outputs(y, adapter.logits(few).shape[1], classes)
        chips = Chips(adapter, few)
        reasons = {name: CONDITIONS[name].misfit(driven.spec) or chips.obstacle(name) for name in plan}
        left_out = {name: reason for name, reason in reasons.items() if reason}
        for name in (name for name in options.named if name in left_out and options.insist):
            raise InputError(f"{name} cannot be measured here. {left_out[name]}")
        logits = predictions.all_logits(adapter, x, options.batch_size)
        bench = _Bench(chips, Sensor.of(driven.spec, x), samples, options)
        conditions = bench.sweeps({name: each for name, each in plan.items() if name not in left_out})
        kernel = adapter.kernel()
    doubts = [f"{check.detail} {check.remedy}" for check in predictions.check_classes(logits, y, classes)]
    doubts += [*predictions.chance_notes(logits, y), *predictions.class_notes(logits.shape[1], classes)]
    return StressRecord(
        samples=len(y),
        devices=len(bench.shares),
        clean=wilson(int((logits.argmax(1) == y).sum()) / len(y), len(y)),
        conditions=conditions,
        left_out=left_out,
        subject=subject,
        notes=[*notes, *adapter.notes, *doubts, *predictions.tie_notes(logits, y, "clean")],
        seed=options.seed,
        version=version("spikeproof"),
        kernel=kernel,
        device=str(adapter.device),
        seconds=round(time.perf_counter() - started, 3),
        sample_ids=places.tolist(),
    )


@dataclass
class _Bench:
    chips: Chips
    sensor: Sensor
    samples: Samples
    options: StressOptions

    def __post_init__(self) -> None:
        count, seed = len(self.samples.y), self.options.seed
        orders = (
            torch.randperm(count, generator=seeds.generator(seed, n)) for n in range(self.options.repeats)
        )
        self.shares = [rows for order in orders for rows in order.tensor_split(min(DEVICES, count))]

    def sweeps(self, plan: Mapping[str, Planned]) -> dict[str, Sweep]:
        found = {}
        with progress.track("stress test", sum(len(each.strengths) for each in plan.values())) as advance:
            for name, (strengths, headline) in plan.items():
                points = []
                for strength in strengths:
                    points.append(self._point(name, strength))
                    advance(1)
                found[name] = Sweep(unit=CONDITIONS[name].unit, headline=headline, points=points)
        return found

    def _point(self, name: str, strength: float) -> StressPoint:
        right = [self._right({name: strength}, number, rows) for number, rows in enumerate(self.shares)]
        devices, overall = [mean(each) for each in right], mean(one for each in right for one in each)
        interval = over_devices(overall, devices, len(self.samples.y), self.options.repeats)
        return StressPoint(strength=strength, devices=devices, **interval.model_dump())

    def _right(self, strengths: dict[str, float], number: int, rows: Tensor) -> list[float]:
        """1 for each of these samples that device `number` gets right, and not by outputs that are no numbers."""
        adapter, seed = self.chips.adapter, seeds.derive(self.options.seed, "device", number)
        generator, right = seeds.generator(seed, "inputs"), []
        with self.chips.running(faults_of(strengths, seed)) as chip:
            for place, batch in enumerate(rows.split(self.options.batch_size)):
                x = disturbed(self.samples.x[batch], strengths, self.sensor, seed, generator)
                with adapter.draw(seeds.derive(seed, place)):
                    logits = chip(x.to(adapter.device)).cpu()
                right += (
                    ((logits.argmax(1) == self.samples.y[batch]) & ~logits.isnan().any(1)).float().tolist()
                )
        return right
