"""Labels from CSV files that name each sample, for files that are not sorted into class folders."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from spikeproof.data.folders.split_names import is_only_a_role, role_of, settle_roles
from spikeproof.data.folders.tree import Tree, normal
from spikeproof.data.formats.tables import Row, as_whole, heading, read_rows
from spikeproof.errors import InputError

LABEL_HEADINGS = ("label", "class")
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")
# What people write for a sample that has no label, and numbers that cannot count classes.
NO_CLASS = re.compile(
    r"[?.\-–—_*]+|[-−]\d[\d.,]*|\d*[.,]\d+|unlabell?ed|missing|tbd|todo|<na>|\\n", re.IGNORECASE
)
DECORATION = re.compile(r"</?[a-z]+>|&nbsp;|^[*`]+(?=\w)|(?<=\w)(\*\*|[`.,;])$")
SPLIT_WORDS = re.compile(r"split|partition|fold(?!er)|holdout|is_?(train|test|val)", re.IGNORECASE)
LABEL_TABLE = re.compile(r"(^|/)(labels?|train)\.[ct]sv$", re.IGNORECASE)
ROWS_TO_JUDGE_BY = 50

Spellings = dict[str, list[str]]


def from_label_tables(
    tree: Tree, files: list[str], notes: list[str], guess: bool = False
) -> tuple[dict[str, dict[str, list[str]]], list[str]] | None:
    """Each role's files by class, and the class names. None if no table names any of `files`.

    A table that could mean two things is refused, unless `guess` asks for the first readers' choice.
    """
    spellings = _spellings(files)
    found: dict[str, tuple[str, str]] = {}
    for table in tree.sizes:
        if table.lower().endswith((".csv", ".tsv")) and "submission" not in table.lower():
            for file, entry, where in _entries(Path(tree.path(table)), spellings, notes, guess):
                if found.setdefault(file, entry) != entry:
                    raise InputError(f"{where} labels {file} a second time, and differently. Keep one row.")
    if not found and (meant := [table for table in tree.sizes if LABEL_TABLE.search(table)]):
        raise InputError(
            f"{tree.path(meant[0])} labels none of the files, such as {files[0]}. It needs a column of their names "
            "and a column label."
        )
    if not found:
        return None
    named: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in filter(found.__contains__, files):
        role, label = found[file]
        named[role][label].append(file)
    if "all" in named and len(named) > 1:
        raise InputError(f"{tree.origin} gives a split for some files and none for others. Give all a split.")
    if len(found) < len(files):
        first = next(file for file in files if file not in found)
        notes.append(f"Left out {len(files) - len(found):,} file(s) that no table labels, such as {first}.")
    return settle_roles(named, notes), _classes(
        Counter(label for _, label in found.values()), tree.origin, guess
    )


def _classes(labels: Counter[str], origin: str, guess: bool) -> list[str]:
    """Small numbers keep their value, as in an array of labels. Names are numbered in sorted order."""
    if all(re.fullmatch(r"0|[1-9][0-9]{0,3}", label) for label in labels):
        return [str(number) for number in range(max(map(int, labels)) + 1)]
    are_mostly_numbers = 2 * sum(labels[label] for label in labels if label.isdecimal()) > labels.total()
    words = [label for label in labels if not label.isdecimal()]
    if are_mostly_numbers and len(words) == 1 and len(words[0]) > 1 and not guess:
        raise InputError(
            f"{origin} has numbers for labels, but {labels[words[0]]} row(s) have {words[0]!r}. Give those a "
            "number, or remove them."
        )
    loosely: dict[str, str] = {}
    for label in sorted(labels):
        if are_mostly_numbers and labels[label] == 1 and not label.isdecimal():
            raise InputError(f"{origin} has numbers for labels, but one row has {label!r}. Correct that row.")
        bare = label if guess else DECORATION.sub("", unicodedata.normalize("NFKC", label))
        twin = loosely.setdefault(" ".join(bare.casefold().split()), label)
        if twin != label and len(label) > 1:
            raise InputError(f"{origin} has the labels {twin!r} and {label!r}. Spell each class one way.")
    return sorted(labels)


def _spellings(files: list[str]) -> Spellings:
    """Each way that a table may name a file: any tail of its path, with or without the suffix, in any case."""
    spellings = defaultdict(list)
    for file in files:
        parts = _spelled(file).split("/")
        tails = {"/".join(parts[start:]) for start in range(len(parts))}
        for spelling in tails | {tail.rpartition(".")[0] for tail in tails}:
            spellings[spelling].append(file)
    return {spelling: named for spelling, named in spellings.items() if spelling}


def _spelled(name: str) -> str:
    spelled = normal(name).replace("\\", "/").removeprefix("./").casefold()
    return re.sub(r"^(\d+)\.0+$", r"\1", spelled)  # A spreadsheet's form of the stem of 101.png.


def _entries(
    path: Path, spellings: Spellings, notes: list[str], guess: bool
) -> Iterator[tuple[str, tuple[str, str], str]]:
    """(file, (role, label), place in the table) for each row."""
    rows = read_rows(path)
    file_column = _file_column(rows[:ROWS_TO_JUDGE_BY], spellings)
    if file_column is None:
        return
    start = next(n for n, row in enumerate(rows) if _spelled(row.cell(file_column)) in spellings)
    start = next(
        (n + 1 for n in reversed(range(start)) if _column(rows[n], LABEL_HEADINGS) is not None), start
    )
    header = rows[start - 1] if start else Row(0, [])
    body = [row for row in rows[start:] if row.cells != header.cells]
    split_column = _column(header, ("split",))
    label_column = _label_column(header, body, {file_column, split_column}, path)
    if label_column is None:
        return
    if header.cell(label_column) and _column(header, LABEL_HEADINGS) != label_column:
        notes.append(f"The labels are taken from the column {header.cell(label_column)!r} of {path.name}.")
    unread = _may_be_the_split(header, body, file_column) if split_column is None and not guess else None
    for row in body:
        where = f"{path}, line {row.line}"
        role = role_of(path.stem) if split_column is None else _split(row.cell(split_column), where)
        file = _file(row.cell(file_column), role, spellings, where)
        role, label = role or _folder_role(file), _label(row, label_column, header, where)
        if unread and not role:
            raise InputError(
                f"{path} has a column {unread!r}, which may be a split. Head the column that has train or test in "
                "each row split, or remove this one to get a seeded split."
            )
        if NO_CLASS.fullmatch(label) and not guess:
            raise InputError(
                f"{where} has the label {label!r}, which may mean that there is none. Give a name or a whole "
                "number from 0, or remove the row."
            )
        yield file, (role or "all", label), where


def _file_column(rows: list[Row], spellings: Spellings) -> int | None:
    width = max((len(row.cells) for row in rows), default=0)
    named = [{_spelled(row.cell(column)) for row in rows} & spellings.keys() for column in range(width)]
    # A column of row numbers can match files called 0.png, 1.png and so on, so one with suffixes wins.
    scores = [len(names) * (1 + any("." in name for name in names)) for names in named]
    return max(reversed(range(width)), key=scores.__getitem__) if any(scores) else None


def _column(header: Row, headings: tuple[str, ...]) -> int | None:
    names = [heading(cell) for cell in header.cells]
    return next((names.index(name) for name in headings if name in names), None)


def _may_be_the_split(header: Row, body: list[Row], file_column: int) -> str | None:
    """A column that looks like one. To pass it over would put test samples among those for training."""
    for column in sorted({n for row in body for n in range(len(row.cells))} - {file_column}):
        name, cells = header.cell(column), {row.cell(column) for row in body}
        roles = {role_of(cell) for cell in cells if is_only_a_role(cell)}
        if heading(name) not in LABEL_HEADINGS and (SPLIT_WORDS.search(name) or len(roles) > 1):
            return name or f"number {column + 1}"
    return None


def _label_column(header: Row, body: list[Row], taken: set[int | None], path: Path) -> int | None:
    """The column headed label or class, or else the only one left. None for a mere list of files."""
    if (headed := _column(header, LABEL_HEADINGS)) not in taken | {None}:
        return headed
    others = sorted({n for row in body for n, cell in enumerate(row.cells) if cell} - taken)
    if len(others) > 1:
        listed = ", ".join(header.cell(n) or f"column {n + 1}" for n in others[:8])
        raise InputError(
            f"{path} has {len(others)} columns that may be the labels ({listed}). Head the right one label, "
            "and a column of train and test split."
        )
    return others[0] if others else None


def _split(cell: str, where: str) -> str:
    if not (role := role_of(cell)):
        raise InputError(f"{where}: the split is {cell!r}. Expected train, validation or test.")
    return role


def _folder_role(file: str) -> str | None:
    return next(filter(None, map(role_of, reversed(PurePosixPath(file).parent.parts))), None)


def _file(cell: str, role: str | None, spellings: Spellings, where: str) -> str:
    files = spellings.get(_spelled(cell), [])
    if len(files) > 1:
        files = [file for file in files if _folder_role(file) == role] or files
    if len(files) != 1:
        found = f"both {files[0]} and {files[1]}" if files else "no file"
        raise InputError(f"{where}: {cell!r} names {found}. Give the file's path, or remove the row.")
    return files[0]


def _label(row: Row, column: int, header: Row, where: str) -> str:
    if header.cells and any(row.cells[len(header.cells) :]):
        raise InputError(f"{where} has more cells than the header. Quote a label that holds the separator.")
    label = row.cell(column)
    if label.casefold() in BLANKS or re.fullmatch(r"#[A-Z/0]+[!?]", label):
        raise InputError(f"{where} has no label (found {label!r}). Give one, or remove the row.")
    if re.search(r"[\x00-\x1f]", label):
        raise InputError(f"{where}: the label {label!r} has a control character. Check the quotes around it.")
    return label if (number := as_whole(label)) is None else str(number)
