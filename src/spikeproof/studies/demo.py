"""The demo: small spiking networks, trained and audited, one of them hardened, and all compared on one page."""

from functools import partial
from pathlib import Path
from typing import Any

from spikeproof import progress
from spikeproof.auditing.from_disk import audit_run
from spikeproof.hardening.api import harden
from spikeproof.records.audit import REPORT
from spikeproof.records.folders import HoldsOtherWork, guard_folder
from spikeproof.records.hardening import AFTER, RUN
from spikeproof.records.outputs import remove_output
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.page import write_report
from spikeproof.reporting.formats.files import is_report
from spikeproof.training.api import train
from spikeproof.training.folder import remove_results

SHARED: dict[str, Any] = {
    "data": "fashion-mini",
    "eps": 0.1,
    "model": "spiking-compact",
    "validation": 0.05,
    "neuron": {"tau": "none", "initial": 0.5},  # The one whose bounds are cheapest to train through.
}
SAMPLES, HARDENING_EPOCHS = 200, 20
# By folder name: the label in the table, and the arguments of `train`. The first is hardened at the end.
NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("Plain", {"epochs": 5}),
    "stod": ("STOD", {"defense": "stod", "epochs": 5}),
    "at": ("Adversarial training", {"defense": "at", "epochs": 5, "at.steps": 3}),
}
HARDENED = "hardened"


def run_demo(out: Path, device: str | None = None, overwrite: bool = False) -> list[Entry]:
    """Write runs/, audits/, hardened/ and report.html under `out`, resuming whatever is there.

    `overwrite` trains a finished demo again. Of an unfinished one it replaces only what does not fit, so that
    an interrupted command resumes.
    """
    if guard_folder(out, {REPORT: is_report}) and overwrite:
        for run in (*(out / "runs" / name for name in NETWORKS), out / HARDENED / RUN):
            remove_results(run)
        remove_output(out / REPORT)
    options: dict[str, Any] = {"level": "quick", "samples": SAMPLES, "device": device}
    for name, (label, settings) in NETWORKS.items():
        progress.say(f"{label}: training, then auditing {SAMPLES} test images")
        run = out / "runs" / name
        for work in (
            partial(train, run, device=device, **SHARED | settings),
            partial(audit_run, run, out / "audits" / name, label=label, **options),
        ):
            try:
                work()
            except HoldsOtherWork:
                if not overwrite:
                    raise
                work(overwrite=True)
    first, labels = next(iter(NETWORKS)), [label for label, _ in NETWORKS.values()]
    progress.say(f"{labels[0]}, hardened")
    harden(out / "runs" / first, out=out / HARDENED, epochs=HARDENING_EPOCHS, overwrite=overwrite, **options)
    audits = [*(out / "audits" / name for name in NETWORKS), out / HARDENED / AFTER]
    return write_report(audits, out / REPORT, labels=[*labels, f"{labels[0]}, hardened"]).entries
