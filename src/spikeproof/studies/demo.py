"""The demo: small spiking networks, trained, audited and compared on one page."""

from functools import partial
from pathlib import Path
from typing import Any

from spikeproof import progress
from spikeproof.auditing.from_disk import audit_run
from spikeproof.records.audit import REPORT
from spikeproof.records.folders import HoldsOtherWork, guard_folder
from spikeproof.records.outputs import remove_output
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.page import write_report
from spikeproof.reporting.formats.files import is_report
from spikeproof.training.api import train
from spikeproof.training.folder import remove_results

SHARED: dict[str, Any] = {"data": "fashion-mini", "eps": 0.1, "width": 0.5}
SAMPLES = 200
# By folder name: the label in the table, and the arguments of `train`.
NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("Plain", {"epochs": 5}),
    "stod": ("STOD", {"defense": "stod", "epochs": 5}),
    "at": ("Adversarial training", {"defense": "at", "epochs": 5, "at.steps": 3}),
    "certified": ("Certified recipe", {"recipe": "certified", "width": 1.0, "epochs": 20}),
}


def run_demo(out: Path, device: str | None = None, overwrite: bool = False) -> list[Entry]:
    """Write runs/, audits/ and report.html under `out`, resuming whatever is there.

    `overwrite` trains a finished demo again. Of an unfinished one it replaces only what does not fit, so that
    an interrupted command resumes.
    """
    if guard_folder(out, {REPORT: is_report}) and overwrite:
        for name in NETWORKS:
            remove_results(out / "runs" / name)
        remove_output(out / REPORT)
    for number, (name, (label, settings)) in enumerate(NETWORKS.items(), 1):
        progress.say(f"[{number}/{len(NETWORKS)}] {label}: training, then auditing {SAMPLES} test images")
        run, audit = out / "runs" / name, out / "audits" / name
        # A certificate covers only a CPU's arithmetic.
        audit_on = "cpu" if name == "certified" else device
        for work in (
            partial(train, run, device=device, **SHARED | settings),
            partial(audit_run, run, audit, level="quick", samples=SAMPLES, label=label, device=audit_on),
        ):
            try:
                work()
            except HoldsOtherWork:
                if not overwrite:
                    raise
                work(overwrite=True)
    return write_report([out / "audits" / name for name in NETWORKS], out / REPORT).entries
