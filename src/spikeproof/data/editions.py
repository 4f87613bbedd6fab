"""The editions of the data readers. A stored run is given its data as the edition that it was trained on read it.

The number rises when the readers give other samples or labels for the same files.
"""

from typing import NamedTuple

from spikeproof.records.input import Orientation


class Edition(NamedTuple):
    number: int
    all_bytes_are_pixels: bool = False  # Whole numbers up to 255 are divided by it, and booleans are not.
    guesses_labels: bool = False  # A doubtful label table or numbering is taken, and not refused.
    # Every AEDAT 2.0 record is a pixel of CIFAR10-DVS, and the cameras of an AEDAT 3.1 file are merged.
    one_aedat_reading: bool = False

    def orientation(self, stored: Orientation | None) -> Orientation | None:
        """The one under which today's readers turn recordings as this edition did."""
        return "cifar10-dvs" if self.one_aedat_reading else stored


FIRST = Edition(1, all_bytes_are_pixels=True, guesses_labels=True, one_aedat_reading=True)
CURRENT = Edition(2)


def edition(number: int) -> Edition:
    return FIRST if number == FIRST.number else CURRENT
