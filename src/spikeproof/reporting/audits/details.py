"""Everything that a report shows about one audit."""

from spikeproof.records.audit import AttackRecord, AuditRecord, Check, Protocols
from spikeproof.records.checks import CHECKS
from spikeproof.reporting.audits.classes import class_table
from spikeproof.reporting.audits.curves import draws_plots, eps_plot
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.examples import example_blocks
from spikeproof.reporting.audits.names import eps_text, literature_name, norm_text, threat_text
from spikeproof.reporting.document.blocks import Block, CheckCard, Facts, Plots, Tone
from spikeproof.reporting.document.tables import Cell, Percent, Table, percent

PROTOCOLS = {
    "known": ("Draw known", "the attacker knows the draw that will score the input"),
    "redraw": ("Redraw", "the attack sees one draw and is scored on others, as in the CTRW paper"),
    "fresh": ("Fresh draw per step", "each step of the attack sees one new draw"),
    "averaged": ("Averaged gradients", "each step averages many draws (EOT), which gives the headline"),
}
COSTS = ("Forward", "Backward", "Seconds")
ROLES = {
    "literature": "Literature attacks run as papers run them.",
    "named": "Named attacks were asked for, and ran on every sample.",
    "cascade": "The cascade passes on only the survivors, so a late attack that breaks few need not be weak.",
    "probe": "A probe tries a few survivors, to test the other attacks.",
    "escalation": "An escalation ran because a self-check failed.",
    "protocol": "A protocol is another way to score a randomized model.",
}


def audit_parts(entry: Entry, pictures: bool) -> dict[str, list[Block]]:
    """The blocks under each title. Without `pictures`, nothing is drawn."""
    audit = entry.audit
    parts: dict[str, list[Block]] = {
        "Self-checks": _check_blocks(audit),
        "Accuracy against ε": _curve_blocks(entry, pictures),
        "Randomness": _protocol_blocks(entry.label, audit.protocols, pictures) if audit.protocols else [],
        "Classes": [table] if (table := class_table(entry)) else [],
        "Attacks": _attack_blocks(audit),
        "Attacks without a bound on ε": _unbounded_blocks(audit),
        "Adversarial examples": example_blocks(entry) if pictures else [],
        "What ran": [_facts(audit)],
    }
    return {title: blocks for title, blocks in parts.items() if blocks}


def curve_table(entry: Entry) -> Table:
    keys = list(entry.audit.literature)
    rows: list[list[Cell]] = [
        [
            eps_text(p.eps),
            *(percent(p.literature.get(key)) for key in keys),
            percent(p.robust, True),
            percent(p.certified, strong=True),
        ]
        for p in entry.points
    ]
    caption = f"Accuracy of “{entry.label}” in % at each ε ({norm_text(entry.audit.threat)})."
    return Table(
        ["ε", *map(literature_name, keys), "Audited", "Certified"], rows, caption
    ).without_empty_columns()


def protocol_table(label: str, protocols: Protocols) -> Table:
    rows, notes = [], []
    for key, (name, meaning) in PROTOCOLS.items():
        if score := getattr(protocols, key):
            rows.append((name, percent(score, strong=key == "averaged")))
            notes.append(f"{name}: {meaning}.")
    if repeats := [point for point in protocols.resubmissions if point.tries > 1]:
        rows += [(f"{point.tries} resubmissions", Percent(point.accuracy)) for point in repeats]
        notes.append("Resubmissions: the same input is sent again, and one wrong answer is enough.")
    return Table(["Protocol", "Accuracy"], rows, f"Accuracy of “{label}” in % under each protocol.", notes)


def _attack_blocks(audit: AuditRecord) -> list[Block]:
    if not audit.attacks:
        return ["No attack within the budget had a sample to work on."]
    columns = ["Attack", "Attacked", "Broken", "New", "Accuracy alone, %", *COSTS, "Role", "Spike gradient"]
    rows = [
        [a.name, a.attacked, a.broken, a.added, percent(a.accuracy), *_cost(a), a.role, a.gradient]
        for a in audit.attacks
    ]
    notes = [
        "“New” counts samples that no earlier attack had broken, at this ε or a smaller one. Forward and "
        "backward count passes of one sample.",
        " ".join(ROLES[role] for role in dict.fromkeys(attack.role for attack in audit.attacks)),
        *(
            f"{a.rejected:,} proposals of {a.name} lay outside the budget or the input range and did not count."
            for a in audit.attacks
            if a.rejected
        ),
    ]
    caption = f"What each attack broke and what it cost, in the order run, at {threat_text(audit.threat)}."
    return [Table(columns, rows, caption, notes).without_empty_columns()]


def _cost(attack: AttackRecord) -> list[Cell]:
    return [attack.forward, attack.backward, attack.seconds]


def _check_blocks(audit: AuditRecord) -> list[Block]:
    if not audit.checks:
        return ["No self-check ran."]
    passed = sum(check.passed for check in audit.checks)
    doubts = sum(check.in_doubt for check in audit.checks)
    summary = "These look for signs that the attacks failed for another reason than robustness. "
    summary += f"{passed} of {len(audit.checks)} passed"
    if resolved := len(audit.checks) - passed - doubts:
        summary += f"; {resolved} failed, and the audit made up for it"
    if doubts:
        summary += f"; {doubts} left doubt"
    ordered = sorted(audit.checks, key=lambda check: (not check.in_doubt, check.passed))
    return [f"{summary}.", *map(_check_card, ordered)]


def _check_card(check: Check) -> CheckCard:
    tone: Tone = "good" if check.passed else "bad" if check.in_doubt else "caution"
    status = {"good": "passed", "bad": "in doubt", "caution": "resolved"}[tone]
    meaning = CHECKS.get(check.name)
    lines = [
        ("", check.detail),
        ("The check fails if", meaning.fails_if if meaning and not check.passed else None),
        ("The audit's response", check.escalation),
        ("What to do", check.remedy if check.in_doubt else None),
    ]
    return CheckCard(tone, status, check.name, [(label, text) for label, text in lines if text])


def _curve_blocks(entry: Entry, pictures: bool) -> list[Block]:
    if len(entry.points) < 2:
        return []
    return [Plots([eps_plot(entry)] if pictures else []), curve_table(entry)]


def _protocol_blocks(label: str, protocols: Protocols, pictures: bool) -> list[Block]:
    draws = [(point.draws, Percent(point.accuracy)) for point in protocols.draws]
    blocks: list[Block] = [
        "This model answers at random, so its accuracy depends on what the attacker is assumed to know. "
        f"Inputs were scored on {protocols.scoring_draws} draws that no attack had seen, "
        "except where the draw is known. So each figure carries some noise from its own draws.",
        Plots(draws_plots(protocols) if pictures else []),
        protocol_table(label, protocols),
    ]
    return [*blocks, Table(["Draws averaged", "Accuracy, %"], draws)] if draws and not pictures else blocks


def _unbounded_blocks(audit: AuditRecord) -> list[Block]:
    columns = ["Attack", "Attacked", "Broken", "Median L∞", "Median L2", "Median L0", *COSTS]
    rows = [
        [a.name, a.attacked, a.broken, a.median_linf, a.median_l2, a.median_l0, *_cost(a)]
        for a in audit.unbounded
    ]
    caption = (
        "These may change an input by any amount, so they never enter the audited figure. "
        "The medians give the size of the changes that fooled the model."
    )
    return [Table(columns, rows, caption).without_empty_columns()] if rows else []


def _ties(audit: AuditRecord) -> str | None:
    ties = audit.ties
    if ties is None or not (ties.clean or ties.attacked):
        return None
    return f"{ties.clean:.1%} of clean and {ties.attacked:.1%} of attacked inputs"


def _facts(audit: AuditRecord) -> Facts:
    subject, layers = audit.subject, audit.spiking_layers
    pairs = {
        "Model": subject.model,
        "Settings": ", ".join(f"{key} = {value}" for key, value in subject.settings.items()),
        "Weights": f"{subject.bits}-bit integers" if subject.bits else None,
        "Data": subject.data,
        "Samples": f"{audit.samples:,}"
        + (f", each {'×'.join(map(str, subject.shape))}" if subject.shape else ""),
        "Split": subject.split,
        "Threat": threat_text(audit.threat),
        "Most work, if certified": audit.activity and str(audit.activity),
        "Level": audit.level or "named attacks only",
        "Seed": str(audit.seed),
        "Spiking layers": f"{layers.found} found, {layers.swapped} reached" if layers.found else None,
        "Spikes out of reach": ", ".join(layers.unreached),
        "Best spike gradient": audit.gradient,
        "Tied outputs": _ties(audit),
        "Kernel": audit.kernel,
        "Device": audit.device + (f", {audit.ranks} processes" if audit.ranks > 1 else ""),
        "Precision": audit.precision,
        "Precision of the searches' gradients": audit.gradient_precision,
        "Faster products": audit.products,
        "Time": f"{audit.seconds:,.1f} s" if audit.seconds else None,
        "spikeproof": audit.version,
        "Split hash": subject.split_hash,
        "Sample hash": subject.data_hash,
        "Model hash": subject.model_hash,
    }
    return Facts([(name, value) for name, value in pairs.items() if value])
