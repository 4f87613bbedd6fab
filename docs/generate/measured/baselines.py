"""Our larger recipes, beside our runs of other methods and the published figures."""

from benchmarks import results
from benchmarks.baselines.store import stored
from docs.generate.markdown import percent, table, with_interval
from docs.generate.measured import studies
from spikeproof.records.intervals import wilson

# Each row has the method, its network, its clean and robust accuracy, and the attack with the figures' source.
PUBLISHED_CIFAR = (
    ("STOD", "Spiking VGG-11, T = 4", 90.9, 36.7, "PGD-7; its paper, Table 2"),
    ("CTRW", "ResNet-20", 79.6, 66.3, "PGD-20 on another draw; its supplement, Table 1"),
    (
        "Best of three defenses",
        "SEW-ResNet-19, T = 4",
        "–",
        23.0,
        "SA-PGD with ASSG; arXiv 2512.22522, second-hand",
    ),
    ("Sparse conversion", "Spiking", 83.2, 40.0, "Not known to include ASSG; arXiv 2505.15833, second-hand"),
    ("N-FGSM", "ResNet-18, no spikes", 78.6, 47.8, "AutoAttack; `fzjcdt/FastAT_Benchmark`"),
    ("Exact search", "Binary activations", 35, 22.5, "Any: a proof; `jia-kai/eevbnn`, clean rounded"),
    ("IBP", "17 million weights, no spikes", 48.51, 35.28, "Any: a proof; CTBENCH, second-hand"),
    ("SortNet", "No spikes, 3,000 epochs", 54.84, 40.39, "Any: a proof; `zbh2047/SortNet`"),
)
PUBLISHED_FASHION = (("L∞-distance net", "No spikes", "–", 79.23, "Any: a proof; `zbh2047/L_inf-dist-net`"),)
# For each study, the rows that it gives the comparison, with the names that they have there.
RIVALS = {
    "stod-table2": {"STOD": "STOD"},
    "stod-table1": {
        "SNN": "No defense",
        "AT": "HIRE-SNN",
        **{n: n for n in ("DLIF", "HoSNN", "FEEL", "StoG")},
    },
    "ctrw-eot": {"CTRW": "CTRW", "Baseline": "Adversarial training"},
}


def records() -> dict[str, dict]:
    names = sorted(path.stem for path in (results.FOLDER / "baselines").glob("*.json"))
    return {name: results.read(f"baselines/{name}") for name in names}


def comparison() -> str:
    rows = [
        _heading("CIFAR-10: our recipes"),
        *_recipes("cifar10"),
        _heading("CIFAR-10: our short runs"),
        *(row for study in RIVALS for row in _rivals(study)),
        _heading("CIFAR-10: published"),
        *([*row, ""] for row in PUBLISHED_CIFAR),
        _heading("Fashion-MNIST: ours, and published"),
        *_recipes("fashion-mnist"),
        *([*row, ""] for row in PUBLISHED_FASHION),
    ]
    return table(
        ["Method", "Network", "Clean", "Robust", "The attack that it faced", "Spikes per image"], rows
    )


def checks() -> str:
    rows = [
        [
            f"`{name}`",
            f"{record['training']['seconds'] / 60:.0f}",
            percent(record["standard"]["clean"]["accuracy"]),
            percent(record["standard"]["literature"]["pgd7"]),
            percent(record["standard"]["robust"]["accuracy"]),
            *(_broken(record, part) for part in ("twin", "thorough")),
        ]
        for name, record in records().items()
    ]
    audited = ["Clean", "PGD-7", "Audited"]
    return table(
        ["Run", "Training, minutes", *audited, "Broken through the twin", "Broken by `thorough`"], rows
    )


def _heading(text: str) -> list[str]:
    return [f"**{text}**", *[""] * 5]


def _recipes(data: str) -> list[list[str]]:
    return [_ours(name, record) for name, record in records().items() if name.startswith(data)]


def _ours(name: str, record: dict) -> list[str]:
    test, audit, kept = record["test"], record["standard"], stored(name)
    if "certified" in record:
        robust = wilson(record["certified"], test["samples"]).model_dump()
        attack = f"Any: a proof on {test['samples']:,} images"
    else:
        robust, attack = audit["robust"], _audit("standard", audit["samples"], audit["trusted"])
        broken, tried = _counts(record, "thorough")
        if broken:
            attack += (
                f". **`thorough` would leave about {percent(robust['accuracy'] * (1 - broken / tried))}**"
            )
    bits = f", {record['bits']} bits" if record.get("bits") else ""
    return [
        f"[`{name}`](../../results/runs/{kept.name})",
        f"Spiking, T = {test['steps']}, {record['training']['epochs']} epochs{bits}",
        percent(test["clean"]),
        with_interval(**robust),
        attack,
        f"{test['spikes']:,}",
    ]


def _rivals(study: str) -> list[list[str]]:
    found = {row.name: studies.measured(row)[0] for row in studies.read(study, "small").tables[0].rows}
    return [
        [
            method,
            found[row].model.partition(" on ")[0],
            percent(found[row].clean.accuracy),
            with_interval(**found[row].audited.model_dump()),
            _audit(found[row].level, found[row].samples, found[row].trusted),
            f"{found[row].spikes:,.0f}" if found[row].spikes else "",
        ]
        for row, method in RIVALS[study].items()
    ]


def _audit(level: str | None, samples: int, trusted: bool) -> str:
    return f"`{level}` on {samples:,} images" + ("" if trusted else ", **not trusted**")


def _counts(record: dict, part: str) -> tuple[int, int]:
    """The survivors that a check broke, and those that it tried."""
    groups = [found for name, found in record.items() if name.partition("-")[0] == part]
    return sum(group["broken"] for group in groups), sum(group["samples"] for group in groups)


def _broken(record: dict, part: str) -> str:
    broken, tried = _counts(record, part)
    return f"{broken} of {tried}" if tried else "–"
