"""What a report is made of, apart from any file format. A plain `str` is a paragraph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from spikeproof.reporting.document.tables import Percent, Table

Tone = Literal["good", "caution", "bad", "neutral"]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Notice:
    tone: Tone
    title: str
    lines: Sequence[str] = ()


@dataclass(frozen=True)
class CheckCard:
    """One self-check. `lines` are labelled sentences."""

    tone: Tone
    status: str
    name: str
    lines: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Facts:
    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Bar:
    label: str
    kind: Literal["clean", "claimed", "audited", "certified"]
    percent: Percent


@dataclass(frozen=True)
class Bars:
    groups: Sequence[tuple[str, Sequence[Bar]]]
    caption: str


@dataclass(frozen=True)
class Plot:
    """`source` is a data URI. The legend, as (label, color), is set as text so that it can wrap."""

    title: str
    source: str
    legend: Sequence[tuple[str, str]] = ()
    caption: str = ""


@dataclass(frozen=True)
class Plots:
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Picture:
    """A picture with one frame, or with one for each time step. Frames are data URIs."""

    label: str
    frames: Sequence[str]
    caption: str = ""
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Gallery:
    """Titled cards of pictures."""

    cards: Sequence[tuple[str, Sequence[Picture]]]
    caption: str = ""

    @property
    def frames(self) -> int:
        return max((len(picture.frames) for _, pictures in self.cards for picture in pictures), default=1)


Block = str | Heading | Notice | CheckCard | Facts | Table | Bars | Plots | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folded: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    verdict: str
    sections: Sequence[Section]
    subtitle: str = ""
    notices: Sequence[Notice] = ()
