"""The evidence for the audit's attacks."""

from collections.abc import Iterable

from benchmarks import results
from docs.generate.markdown import percent, table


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


def singles() -> str:
    networks = {name: found["singles"] for name, found in _networks("standard").items() if found["singles"]}
    rows = (
        [f"`{name}`", *(cell for found in networks.values() for cell in _timed(found[name]))]
        for name in _names(networks.values())
    )
    return table(["Attack", *(head for name in networks for head in (name, "Seconds"))], rows)


def gains() -> str:
    def cells(attack: dict | None) -> list[str]:
        return [percent(attack["accuracy"]), attack["after_opener"]["broken"]] if attack else ["", ""]

    networks = {name: found["attacks"] for name, found in _networks("order").items()}
    rows = (
        [f"`{name}`", *(cell for found in networks.values() for cell in cells(found.get(name)))]
        for name in _names(networks.values())
    )
    return table(["Attack", *(head for name in networks for head in (name, "Adds"))], rows)


def order() -> str:
    rows = (
        ["" if place else name, f"`{step['attack']}`", step["broken"], f"{step['passes']:,}", step["seconds"]]
        for name, network in _networks("order").items()
        for place, step in enumerate(network["order"])
    )
    return table(["Network", "Attack", "Breaks", "Passes", "Seconds"], rows)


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
