"""An epoch of the `train` command on two cores, alone and while another program keeps one of them busy.

python -m benchmarks.speed.busy
"""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from spikeproof.records.run import read_metrics

ROUNDS = 2
# The command lets idle threads sleep unless the user has chosen. This is the default of GNU's OpenMP.
WAITING = {"sleeping": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}}


def epoch_seconds(environment: dict[str, str], busy: bool) -> float:
    """The second epoch, since the first loads the kernels."""
    command = [sys.executable, "-m", "spikeproof", "train", "--data=fashion-mini", "--set=epochs=2"]
    with ExitStack() as stack:
        run = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run"
        if busy:
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        subprocess.run(
            [*command, f"--out={run}"], env=os.environ | environment, check=True, capture_output=True
        )
        return read_metrics(run)[-1].seconds


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    times = {name: {"alone": [], "busy": []} for name in WAITING}
    for _ in range(ROUNDS):
        for name, series in times.items():
            for load, seconds in series.items():
                seconds.append(epoch_seconds(WAITING[name], busy=load == "busy"))
    medians = {
        name: {load: statistics.median(s) for load, s in series.items()} for name, series in times.items()
    }
    print("Seconds for an epoch:", medians)
