"""Deciding whether an output folder is new, holds this very run, or must be left alone."""

from contextlib import suppress
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.records import run as files
from spikeproof.records.atomic import write_json, write_text
from spikeproof.records.folders import LOCK, HoldsOtherWork, guard_folder
from spikeproof.records.weights import read_tensors, write_tensors
from spikeproof.runs.assembly import spell_out_defenses
from spikeproof.runs.recipe import Recipe
from spikeproof.runs.resolve import Request
from spikeproof.runs.run import Run, trained_on
from spikeproof.training.checkpoint import TENSORBOARD, TENSORBOARD_SUFFIX

REFERENCES = "references"
# In the order of their removal: without its metrics a run no longer counts as finished.
RESULTS = (files.METRICS, files.CHECKPOINT, files.WEIGHTS, files.SEEN)


def guard_run_folder(folder: Path) -> bool:
    """Refuse a folder in which a run would replace somebody else's file. Returns whether a run began there."""
    records = {files.FACTS: lambda path: files.read_facts(path.parent)}
    return guard_folder(folder, records, (files.RECIPE, *RESULTS))


def claim(folder: Path, request: Request, facts: files.RunFacts, overwrite: bool) -> bool:
    """Make `folder` the home of this run, and say whether the run is finished already."""
    begun = guard_run_folder(folder)
    if overwrite:
        facts.overwrite_hash = _request_hash(request.recipe, facts)
        if begun and not _is_interrupted_overwrite(folder, facts):
            _refuse_to_remove_init(folder, request)
            remove_results(folder)
    if not any((folder / name).exists() for name in (files.CHECKPOINT, files.WEIGHTS)):
        write_json(folder / files.FACTS, facts.model_dump())
        _keep_fingerprints(folder, request)
        write_text(folder / files.RECIPE, request.recipe.as_toml())
        return False
    run = Run(folder)
    if changed := _differences(run, request, facts):
        listed = "; ".join(f"{key} is {values}" for key, values in list(changed.items())[:5])
        raise HoldsOtherWork(
            f"{folder} holds another run: {listed}. Choose another --out, or pass --overwrite."
        )
    if _is_edited(run.facts, facts):
        # A mended crash should not cost the epochs before it.
        progress.say(f"Your code has changed since {folder} began. It resumes; --overwrite starts it afresh.")
    _follow_moves(run, request.recipe)
    if run.facts.classes != facts.classes and len(run.facts.classes) == len(facts.classes):
        run.facts.classes = facts.classes  # The same labels under new names.
        write_json(folder / files.FACTS, run.facts.model_dump())
    if run.finished:
        (folder / files.CHECKPOINT).unlink(missing_ok=True)  # Left by a kill at the very end.
    else:
        write_json(folder / files.FACTS, _resumed(run.facts, facts))
    return run.finished


def remove_results(folder: Path) -> None:
    """Remove what the run in `folder` has trained, and the runs that it trained for its own use."""
    if not guard_run_folder(folder):
        return
    for name in RESULTS:
        (folder / name).unlink(missing_ok=True)
    for events in (folder / TENSORBOARD).glob(f"events.*{TENSORBOARD_SUFFIX}"):
        events.unlink()
    for inner in (folder / REFERENCES / name for name in ("twin", "reference")):
        if inner.resolve().is_relative_to(folder.resolve()) and guard_run_folder(inner):
            remove_results(inner)
            for name in (files.RECIPE, files.FACTS, LOCK):
                (inner / name).unlink(missing_ok=True)
            _remove_if_empty(inner)
    _remove_if_empty(folder / REFERENCES)
    _remove_if_empty(folder / TENSORBOARD)


def _keep_fingerprints(folder: Path, request: Request) -> None:
    """So that an audit can tell the training samples in any data, even once they have been moved or added to."""
    (folder / files.SEEN).unlink(missing_ok=True)
    if request.dataset.train and (seen := trained_on(request.recipe, request.dataset.train)) is not None:
        write_tensors(folder / files.SEEN, {"fingerprints": torch.from_numpy(seen.view("int64"))})


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _request_hash(recipe: Recipe, facts: files.RunFacts) -> str:
    keys = recipe.deciding_keys() | {"init": facts.init_hash or recipe.init}
    return digest(keys, facts.data_hash, facts.split_hash, facts.code_hash, facts.imports_hash, facts.ranks)


def _is_interrupted_overwrite(folder: Path, facts: files.RunFacts) -> bool:
    """Whether this very command has already replaced the folder's run, and can go on with its own."""
    try:
        run = Run(folder)
        if run.finished or run.facts.overwrite_hash != facts.overwrite_hash:
            return False
        if (folder / files.CHECKPOINT).exists():
            read_tensors(folder / files.CHECKPOINT)
    except InputError:
        return False
    return True


def _differences(run: Run, request: Request, facts: files.RunFacts) -> dict[str, str]:
    """What tells the stored run from the requested one. Data and starting weights count by their content."""
    if run.recipe.defense == request.recipe.defense:
        # A run from an earlier release lacks the settings that its defenses have gained since.
        spell_out_defenses(run.recipe, request.code)
    old, new = run.recipe.deciding_keys(), request.recipe.deciding_keys()
    changed = {
        k: f"{old.get(k)!r} there and {new.get(k)!r} here" for k in old | new if old.get(k) != new.get(k)
    }
    if _differ(run.facts.init_hash, facts.init_hash):
        changed.setdefault("init", "other weights now than when it began")
    elif run.facts.init_hash and facts.init_hash:
        changed.pop("init", None)
    if (run.facts.data_hash, run.facts.split_hash) != (facts.data_hash, facts.split_hash):
        changed["the data"] = f"{run.facts.data} there and different samples here"
    if not run.finished and run.facts.ranks != facts.ranks:
        changed["the number of processes"] = f"{run.facts.ranks} there and {facts.ranks} here"
    if run.finished and _is_edited(run.facts, facts):
        changed["the code of your model or defense"] = "not what it was trained with"
    return changed


def _follow_moves(run: Run, recipe: Recipe) -> None:
    """Where the run's data or starting weights have moved, its recipe learns their new place."""
    places = {key: (getattr(run.recipe, key), getattr(recipe, key)) for key in ("data", "init")}
    moved = {
        key: new
        for key, (old, new) in places.items()
        if old and Path(old).is_absolute() and not Path(old).exists() and Path(new).is_absolute()
    }
    if moved:
        write_text(run.folder / files.RECIPE, run.recipe.model_copy(update=moved).as_toml())


def _resumed(old: files.RunFacts, new: files.RunFacts) -> dict[str, object]:
    """A run that goes on elsewhere lists every kernel and device that it has run on."""
    both = {key: f"{getattr(old, key)}, {getattr(new, key)}".split(", ") for key in ("kernel", "device")}
    listed = {key: ", ".join(dict.fromkeys(names)) for key, names in both.items()}
    return {**old.model_dump(), **listed, "code_hash": new.code_hash, "imports_hash": new.imports_hash}


def _is_edited(old: files.RunFacts, new: files.RunFacts) -> bool:
    return _differ(old.code_hash, new.code_hash) or _differ(old.imports_hash, new.imports_hash)


def _differ(old: str | None, new: str | None) -> bool:
    return None not in (old, new) and old != new


def _refuse_to_remove_init(folder: Path, request: Request) -> None:
    init, home = Path(request.recipe.init or ""), folder.resolve()
    if init in (home, home / files.WEIGHTS) or init.is_relative_to(home / REFERENCES):
        raise InputError(
            f"--overwrite would remove {init}, which this run starts from. Choose another --out."
        )
