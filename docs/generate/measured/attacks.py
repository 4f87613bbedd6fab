"""The evidence for the audit's attacks."""

from benchmarks import results
from benchmarks.audit.families import FAMILIES
from docs.generate.markdown import percent, table


def truth() -> str:
    groups: dict[str, list[dict]] = {}
    for family, networks in results.read("audit/truth").items():
        design = FAMILIES[family]
        kind = {"linf": ", encoded" if design.encoder else ", as a current"}.get(design.norm, "")
        groups.setdefault(f"`{design.norm}`{kind}", []).extend(networks.values())
    rows = (
        [
            name,
            len(networks),
            *(f"{sum(each[key] for each in networks):.0f}" for key in ("clean", "exact")),
            f"**{sum(each['audited'][0] for each in networks):.0f}**",
            f"{max(map(excess, networks)):.0f}",
            sum(each["certified"] for each in networks),
            sum(each["trusted"] for each in networks),
        ]
        for name, networks in groups.items()
    )
    head = ["Threat", "Networks", "Clean", "Exact", "`standard`", "Most above on one", "Certified", "Trusted"]
    return table(head, rows)


def excess(network: dict) -> float:
    """By how many samples the worst of a network's audits lies above its exact figure."""
    return max(network["audited"]) - network["exact"]


def large() -> str:
    rows = (
        [name, f"{found['clean']:g}", found["special"], _audited(found), max(found["broken_only_by_special"])]
        for name, found in results.read("audit/large").items()
    )
    return table(
        ["Network", "Clean", "Special attack", "`standard`, by seed", "Broken only by the special"], rows
    )


def cases() -> str:
    rows = (
        [
            name,
            found["samples"],
            f"{found['clean']:g}",
            _audited(found),
            f"{found['passes']:,}",
            found["seconds"],
        ]
        for name, found in sorted(results.read("audit/cases").items())
    )
    return table(["Network", "Images", "Clean", "`standard`", "Passes", "Seconds"], rows)


def _audited(found: dict) -> str:
    each = ", ".join(f"{count:g}" for count in found["audited"])
    together = "" if found["together"] is None else f"; all seeds together {found['together']}"
    return f"**{each}**{together}{'' if found['trusted'] else ', not trusted'}"


def standard() -> str:
    rows = [
        [
            f"{name}, {found['eps']:g}",
            found["samples"],
            percent(found["clean"]),
            f"**{percent(found['standard']['accuracy'])}**",
            percent(found["pyautoattack"]["accuracy"]),
            found["broken_only_by_peer"],
            ", ".join(f"{found[side]['seconds']:.0f}" for side in ("standard", "pyautoattack")),
        ]
        for name, found in _networks("standard").items()
    ]
    accuracies = ["Clean", "`standard`", "pyautoattack", "Broken only by it"]
    return table(["Network, norm and ε", "Images", *accuracies, "Seconds of each"], rows)


def _networks(name: str) -> dict[str, dict]:
    return results.read(f"attacks/{name}")["networks"]
