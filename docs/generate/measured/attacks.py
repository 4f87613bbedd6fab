"""The evidence for the audit's attacks."""

from collections.abc import Iterable

from benchmarks import results
from docs.generate.markdown import percent, table


def release() -> str:
    def row(name: str, found: dict) -> list:
        old, new = found["release"], found["now"]
        audited = (
            percent(side["audited"]) + ("" if side["trusted"] else ", not trusted") for side in (old, new)
        )
        times = ["", ""]
        if new["seconds"]:
            before, now = min(old["seconds"]), min(new["seconds"])
            times = [f"{before:.0f}, {now:.0f}", f"**{before / now:.1f}×**"]
        fewer = f"{old['passes'] / new['passes']:.1f}×"
        return [name, found["samples"], percent(new["clean"]), *audited, fewer, *times]

    head = [
        "Network",
        "Images",
        "Clean",
        "Release",
        "Now",
        "Fewer passes",
        "Seconds, release and now",
        "Faster",
    ]
    return table(head, (row(*case) for case in sorted(results.read("audit/release").items())))


def standard() -> str:
    networks = _networks("standard")
    rows = [
        [
            name,
            found["samples"],
            percent(found["clean"]),
            f"**{percent(found['standard']['accuracy'])}**",
            percent(found["pyautoattack"]["accuracy"]),
            percent(found["all_rivals_together"]),
            found["broken_only_by_rivals"],
            *(f"{found[side]['seconds']:.1f}" for side in ("standard", "pyautoattack")),
        ]
        for name, found in networks.items()
    ]
    accuracies = ["Clean", "`standard`", "pyautoattack", "All rivals together"]
    costs = ["Seconds, `standard`", "Seconds, pyautoattack"]
    return table(["Network", "Images", *accuracies, "Broken only by rivals", *costs], rows)


def gains() -> str:
    def cells(attack: dict | None) -> list[str]:
        return [percent(attack["accuracy"]), attack["after_opener"]["broken"]] if attack else ["", ""]

    networks = {name: found["attacks"] for name, found in _networks("order").items()}
    rows = (
        [f"`{name}`", *(cell for found in networks.values() for cell in cells(found.get(name)))]
        for name in _names(networks.values())
    )
    return table(["Attack", *(head for name in networks for head in (name, "Adds"))], rows)


def peer() -> str:
    rows = (
        [
            f"`{attack}`",
            f"{name.split()[-1]}, {network['eps']:g}",
            *_timed(both["ours"]),
            *_timed(both["pyautoattack"]),
        ]
        for name, network in _networks("peer").items()
        for attack, both in network["attacks"].items()
    )
    return table(["Attack", "Norm and ε", "spikeproof", "Seconds", "pyautoattack", "Seconds"], rows)


def _networks(name: str) -> dict[str, dict]:
    return results.read(f"attacks/{name}")["networks"]


def _timed(outcome: dict) -> list[str]:
    return [percent(outcome["accuracy"]), f"{outcome['seconds']:.1f}"]


def _names(networks: Iterable[dict]) -> list[str]:
    return list(dict.fromkeys(name for attacks in networks for name in attacks))
