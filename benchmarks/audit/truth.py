"""`standard` against the exact robust accuracy of small networks.

    python -m benchmarks.audit.truth WORK [FAMILY...] [--seeds N] [--tuning]

The networks and their exact answers are kept in WORK. With `--tuning` the networks are those that the search was
tuned on, and nothing is recorded.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import spikeproof
from benchmarks import results
from benchmarks.audit.exact import withstands
from benchmarks.audit.families import FAMILIES, REPORTED_SEEDS, TUNING_SEEDS, Task, draw
from spikeproof.hashing import digest

RECORD = "audit/truth"


class Audited(NamedTuple):
    standing: Tensor  # [N]: right on the clean input and on the worst one.
    certified: Tensor
    clean: float
    robust: float
    randomized: bool
    trusted: bool
    passes: int
    seconds: float


def audited(task: Task, seed: int = 0, level: str = "standard") -> Audited:
    started = time.process_time()
    result = spikeproof.audit(task.model, task.x, task.y, level=level, seed=seed, **task.options)
    seconds, found = time.process_time() - started, result.adversarial
    order = found.index.argsort()
    standing = (found.prediction == found.y) & (found.prediction_clean == found.y)
    passes = sum(attack.forward + attack.backward for attack in result.attacks)
    return Audited(
        *(torch.from_numpy(each[order]) for each in (standing, found.certified)),
        *(result.clean.accuracy, result.robust.accuracy, result.randomized, result.trusted),
        passes,
        seconds,
    )


def summary(audits: list[Audited]) -> dict:
    """In samples. `together` is what no audit broke, which means nothing for a randomized model."""
    samples, together = len(audits[0].standing), torch.stack([audit.standing for audit in audits]).all(0)
    return {
        "samples": samples,
        "clean": round(audits[0].clean * samples, 1),
        "audited": [round(audit.robust * samples, 1) for audit in audits],
        "together": None if audits[0].randomized or len(audits) == 1 else int(together.sum()),
        "certified": int(audits[0].certified.sum()),
        "trusted": all(audit.trusted for audit in audits),
        "passes": audits[0].passes,
        "seconds": round(audits[0].seconds, 1),
    }


def known(work: Path, family: str, seed: int) -> tuple[Task, Tensor]:
    """A network of the family, and which of its samples are robust."""
    design = FAMILIES[family]
    path = work / f"{family}-{seed}-{digest(repr(design))[:8]}.safetensors"
    if not path.exists():
        task = draw(design, seed)
        work.mkdir(parents=True, exist_ok=True)
        save_file({"exact": withstands(task.model, task.x, task.y), **task.model.state_dict()}, path)
    stored = load_file(path)
    exact = stored.pop("exact")
    return draw(design, seed, stored), exact


def measure(task: Task, exact: Tensor, seeds: int) -> dict:
    audits = [audited(task, seed) for seed in range(seeds)]
    for audit in audits:
        assert not (exact & ~audit.standing).any(), "The audit broke a sample that was taken to be robust."
        assert not (audit.certified & ~exact).any(), "The audit certified a sample that can be broken."
    return {"exact": int(exact.sum()), **summary(audits)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.audit.truth", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--seeds", type=int, default=3, help="audits of each network")
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"There is no family {unknown.pop()}.")
    torch.set_num_threads(1)
    for family in arguments.families or FAMILIES:
        entries = {}
        for seed in TUNING_SEEDS if arguments.tuning else REPORTED_SEEDS:
            entries[str(seed)] = measure(*known(arguments.work, family, seed), arguments.seeds)
            print(family, seed, entries[str(seed)], flush=True)
        if not arguments.tuning:
            results.update(RECORD, {family: entries})
