"""`spikeproof.harden`: audit, train, audit again, and report both."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import torch
from torch import nn

from spikeproof import progress
from spikeproof.attacks.threat import Eps, Threat, threats_for
from spikeproof.auditing.result import AuditResult
from spikeproof.errors import InputError
from spikeproof.hardening.checkpoint import rewritten
from spikeproof.hardening.method import Choice, choose
from spikeproof.hardening.subject import Subject, opened
from spikeproof.ranks import ranks
from spikeproof.records import hardening as files
from spikeproof.records.atomic import write_json
from spikeproof.records.audit import REPORT
from spikeproof.records.flags import Flags
from spikeproof.records.folders import HoldsOtherWork, guard_folder, working_in
from spikeproof.records.hardening import HardeningRecord, Outcome, Standing, read_hardening
from spikeproof.records.outputs import remove_output, write_output
from spikeproof.records.run import is_run
from spikeproof.records.settings import merged
from spikeproof.reporting.audits.page import write_report
from spikeproof.reporting.document.blocks import Section
from spikeproof.runs.resolve import Request, data_name, resolve
from spikeproof.runs.run import Run
from spikeproof.training.api import train_request, training_splits
from spikeproof.training.folder import remove_results

Result = TypeVar("Result")
LABELS = ("Before hardening", "After hardening")


@dataclass(frozen=True)
class Hardening:
    """What `harden` returns. `before` and `after` are as `audit` returns them."""

    folder: Path
    outcome: Outcome
    before: AuditResult
    after: AuditResult

    @property
    def weights(self) -> Path:
        return self.folder / files.WEIGHTS


def harden(
    model: nn.Module | str | os.PathLike[str],
    data: Any = None,
    eps: Eps | None = None,
    *,
    out: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    defense: Any = None,
    epochs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    norm: str | None = None,
    level: str | None = None,
    attacks: str | Sequence[str] | None = None,
    samples: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    code: Any = (),
    device: str | torch.device | None = None,
    overwrite: bool = False,
    **flags: Unpack[Flags],
) -> Hardening:
    """Audit `model`, train it to withstand `eps`, and audit it again, in the folder `out`. The same call resumes.

    `model` is a module, which is left as it was, `file.py:factory` with its `weights`, or a run. `data` is as for
    `train`, and `settings` are recipe keys. The result has the audits `before` and `after`, and the path `weights`.
    """
    folder, original = Path(out).expanduser(), None if weights is None else Path(weights).expanduser()
    target = (
        model if isinstance(model, nn.Module | str) or not isinstance(model, os.PathLike) else Path(model)
    )
    settings = merged(settings or {}, {} if epochs is None else {"epochs": epochs})
    _guard(folder, target, original, settings)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        opened(target, original, data, settings.get("dataset", {}), code, device, flags) as subject,
    ):
        run = subject.run
        norm = norm or (run.recipe.norm if run else "linf")
        eps = run.eps if run and eps is None and norm == run.recipe.norm else eps
        threat = threats_for(subject.driven.spec, norm, eps)[-1]
        choice = choose(subject.driven, threat, defense)
        asked = partial(_request, subject, threat, data, settings | {"seed": seed})
        training_splits(asked(choice))  # A mistake in the settings or the data must not wait for an audit.
        options = {"eps": eps, "norm": norm, "level": level, "attacks": attacks, "samples": samples}
        options |= {"seed": seed, "batch_size": batch_size}
        with working_in(folder):
            course = _Course(folder, overwrite)
            progress.say("[1/3] Auditing the model as it is.")
            before = course.first_audit(partial(subject.audit_before, folder / files.BEFORE, **options))
            choice = choice.after(before.record)
            progress.say(f"[2/3] Training {files.WAYS[choice.method]}. {choice.reason}".strip())
            request = asked(choice)
            trained = course.stage(partial(train_request, request, folder / files.RUN, subject.device))
            holder = (
                trained.load(code) if run else target if isinstance(target, nn.Module) else request.code.model
            )
            content, left_out = rewritten(holder, original, flags.get("weights_key"))  # type: ignore[arg-type]
            write_output(folder / files.WEIGHTS, content)
            progress.say(f"[3/3] Auditing {folder / files.WEIGHTS}.")
            after = course.stage(
                partial(subject.audit_after, folder / files.AFTER, **options), outdated=False
            )
            outcome = _outcome(choice, trained, before, after, left_out)
            course.finish(outcome)
    return Hardening(folder, outcome, before, after)


def _guard(folder: Path, target: object, original: Path | None, settings: Mapping[str, Any]) -> None:
    if ranks() > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("harden runs in one process. For several, use `train` with the same flags.")
    for key in settings.keys() & {"model", "data", "init", "defense", "driving", "eps", "norm", "seed"}:
        raise InputError(f"{key} is no setting of a hardening. It has an argument or a flag of its own.")
    if is_run(folder):
        raise InputError(f"{folder} holds a training run. Give the hardening a folder of its own.")
    replaced = [folder.resolve() / name for name in (files.WEIGHTS, files.RUN)]
    for source in (Path(each) for each in (original, target) if isinstance(each, str | Path)):
        if any(map(source.resolve().is_relative_to, replaced)):
            raise InputError(
                f"Hardening into {folder} would replace {source}, which it starts from. Choose another --out."
            )
    guard_folder(folder, {files.HARDENING: lambda _: read_hardening(folder)}, (files.WEIGHTS, REPORT))
    if not (folder / files.HARDENING).exists():
        for path in (folder / name for name in (files.BEFORE, files.RUN, files.AFTER)):
            if path.exists():
                raise InputError(f"{path} is no part of a hardening. Move it, or choose another --out.")


def _request(
    subject: Subject, threat: Threat, data: Any, settings: Mapping[str, Any], choice: Choice
) -> Request:
    defense = [
        *subject.kept_defenses,
        *(name for name in choice.defense if name not in subject.kept_defenses),
    ]
    fixed = {
        "data": subject.driven.dataset,
        "defense": defense,
        "norm": threat.norm,
        "eps": threat.channel_eps or threat.eps,
    }
    request = resolve(None, merged(choice.settings, subject.recipe, settings) | fixed)
    request.recipe.data = subject.run.recipe.data if subject.run and data is None else data_name(data)
    return request


class _Course:
    """Keeps the folder's parts in step. `overwrite` replaces only what does not fit, so that it resumes too."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        begun = (folder / files.HARDENING).exists()
        self._record = read_hardening(folder) if begun else HardeningRecord()
        self._store(self._record)

    def stage(self, work: Callable[..., Result], outdated: bool = True) -> Result:
        """With `outdated`, the results no longer hold once this stage is done anew."""
        try:
            return work()
        except HoldsOtherWork:
            if not self._overwrite:
                raise
        self._store(self._record.model_copy(update={"outcome": None}))
        for name in (files.WEIGHTS, REPORT) if outdated else (REPORT,):
            remove_output(self._folder / name)
        return work(overwrite=True)

    def first_audit(self, work: Callable[..., AuditResult]) -> AuditResult:
        result = self.stage(work)
        start = result.record.subject.model_hash

        def begin(overwrite: bool = False) -> None:
            if self._record.start not in (None, start) and not overwrite:
                raise HoldsOtherWork(
                    f"{self._folder} hardened other weights. Choose another --out, or pass --overwrite."
                )
            if overwrite:
                remove_results(self._folder / files.RUN)
            self._store(self._record.model_copy(update={"start": start}))

        self.stage(begin)
        return result

    def finish(self, outcome: Outcome) -> None:
        audits = [self._folder / name for name in (files.BEFORE, files.AFTER)]
        write_report(
            audits,
            self._folder / REPORT,
            labels=LABELS,
            overwrite=True,
            preface=[Section("Hardening", outcome.sentences)],
        )
        self._store(self._record.model_copy(update={"outcome": outcome}))

    def _store(self, record: HardeningRecord) -> None:
        self._record = record
        write_json(self._folder / files.HARDENING, record.model_dump(mode="json"))


def _outcome(
    choice: Choice, run: Run, before: AuditResult, after: AuditResult, left_out: list[str]
) -> Outcome:
    return Outcome(
        method=choice.method,
        defense=run.recipe.defense,
        reason=choice.reason,
        threat=after.record.threat,
        before=Standing.of(before.record),
        after=Standing.of(after.record),
        notes=list(_notes(run, before, after, left_out)),
    )


def _notes(run: Run, before: AuditResult, after: AuditResult, left_out: list[str]) -> Iterator[str]:
    held, last = run.facts.validation_samples, run.metrics[-1]
    yield f"On {held:,} samples held out of the hardening, the clean accuracy is {last.accuracy:.1%}."
    for check in (check for check in after.record.checks if check.in_doubt):
        yield f"Do not quote these figures. {check.detail} {check.remedy or ''}".strip()
    if after.record.robust.accuracy <= before.record.robust.accuracy:
        yield "It is no more robust than before. Try more epochs, another learning_rate or a smaller ε."
    if left_out:
        yield f"{files.WEIGHTS} leaves out what would be out of date or needs pickled code: {', '.join(left_out)}."
