"""Write simulated event recordings of moving-bars or of any image data set, in class folders.

python scripts/simulate_events.py fashion-mini recordings --train 2000 --test 500
"""

import argparse
import sys
from pathlib import Path

from spikeproof import progress
from spikeproof.data.simulated_recordings import write_recordings
from spikeproof.errors import InputError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a name or a path")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=sys.maxsize, help="training recordings (default: all)")
    parser.add_argument("--test", type=int, default=sys.maxsize, help="test recordings (default: all)")
    arguments = parser.parse_args()
    try:
        with progress.shown():
            write_recordings(arguments.data, arguments.out, train=arguments.train, test=arguments.test)
    except InputError as error:
        parser.error(str(error))
