"""How loading scales with the size of a data set, and whether it keeps a model fed.

    python -m benchmarks.data.loading scaling    ten times the images: exits with 1 unless memory stays flat
    python -m benchmarks.data.loading feeding    exits with 1 if training waits for data over 10% of its time
    python -m benchmarks.data.loading cache D    the first and the second load of the data set D

Each writes its own part of results/data/loading.json. Peak memory is read as Linux reports it.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import spikeproof
from benchmarks import results
from spikeproof.data.augment import augment
from spikeproof.data.dataset import Split
from spikeproof.data.sources import load

PHOTO, THUMBNAIL = (500, 375), (64, 64)
# The size of each image, the number in the smaller set, and the form they are stored in.
SETS = {
    "photo folder": (PHOTO, 500, "folder"),
    "photo parquet": (PHOTO, 500, "parquet"),
    "64×64 folder": (THUMBNAIL, 2000, "folder"),
}
MOST_MEMORY_GROWTH = 1.15
MOST_TIME_GROWTH = 12
MOST_WAITING = 0.10


def pictures(size: tuple[int, int]) -> list[bytes]:
    """Ten JPEGs of smooth shapes with grain. At 500×375 each takes about 100 kB."""
    draws, files = np.random.default_rng(0), [io.BytesIO() for _ in range(10)]
    for file in files:
        shapes = Image.fromarray(draws.integers(0, 256, (12, 16, 3), np.uint8)).resize(size)
        grainy = np.asarray(shapes) + draws.normal(0, 12, (size[1], size[0], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return [file.getvalue() for file in files]


def write_set(path: Path, size: tuple[int, int], count: int, form: str) -> Path:
    images = pictures(size)
    if form == "parquet":
        import pyarrow.parquet

        cells = [{"bytes": images[n % 10], "path": None} for n in range(count)]
        table = pyarrow.table({"image": cells, "label": [n % 10 for n in range(count)]})
        pyarrow.parquet.write_table(table, path, row_group_size=100, use_dictionary=False)
        return path
    for n in range(count):
        (path / str(n % 10)).mkdir(parents=True, exist_ok=True)
        (path / str(n % 10) / f"{n}.jpg").write_bytes(images[n % 10])
    return path


def shuffled(split: Split, batch: int) -> tuple[torch.Tensor, ...]:
    return torch.randperm(len(split), generator=torch.Generator().manual_seed(0)).split(batch)


def peak_megabytes(process: int | str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def children() -> list[str]:
    files = Path("/proc/self/task").glob("*/children")
    return [child for file in files for child in file.read_text().split()]


def epoch(path: str) -> dict:
    """Load from an empty cache and read one shuffled, augmented epoch. Run in a process of its own."""
    start, workers = time.perf_counter(), 0.0
    split = load(path, purpose="test").test
    batches = shuffled(split, 64)
    for number, _ in enumerate(split.batches(batches, augment_seed=0), 1):
        if number == len(batches):
            workers = sum(map(peak_megabytes, children()))
    seconds, megabytes = round(time.perf_counter() - start, 2), round(peak_megabytes("self"))
    return {
        "images": len(split),
        "seconds": seconds,
        "megabytes": megabytes,
        "workers_megabytes": round(workers),
    }


def scaling(scratch: Path) -> tuple[dict, bool]:
    found = {}
    for name, (size, count, form) in SETS.items():
        paths = [write_set(scratch / f"{name} {n}", size, n, form) for n in (count, 10 * count)]
        command = [sys.executable, "-m", "benchmarks.data.loading", "epoch"]
        small, large = (json.loads(subprocess.check_output([*command, path])) for path in paths)
        memory = [run["megabytes"] + run["workers_megabytes"] for run in (small, large)]
        found[name] = {
            "small": small,
            "large": large,
            "memory_ratio": round(memory[1] / memory[0], 2),
            "time_ratio": round(large["seconds"] / small["seconds"], 1),
        }
    return found, all(
        one["memory_ratio"] <= MOST_MEMORY_GROWTH and one["time_ratio"] <= MOST_TIME_GROWTH
        for one in found.values()
    )


def feed(split: Split, name: str, batch: int, steps: int) -> dict:
    """The loader alone, then within SGD steps. The first step warms up both the loader and the model."""
    change = {"crop": 0 if split.streamed else 4, "flip": True}
    draws, start = torch.Generator().manual_seed(0), time.perf_counter()
    for x, _ in split.batches(shuffled(split, batch), augment_seed=0):
        augment(x, draws, **change)
    alone = len(split) / (time.perf_counter() - start)
    model = spikeproof.build(name, shape=split.store.shape, classes=10).train()
    optimizer, batches = (
        torch.optim.SGD(model.parameters(), 0.01),
        split.batches(shuffled(split, batch), augment_seed=0),
    )
    waits, totals = [], []
    for _ in range(steps + 1):
        start = time.perf_counter()
        x, y = next(batches)
        x = augment(x, draws, **change)
        waits.append(time.perf_counter() - start)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        totals.append(time.perf_counter() - start)
    return {
        "model": name,
        "batch": batch,
        "steps": steps,
        "loader_images_per_second": round(alone),
        "training_images_per_second": round(batch * steps / sum(totals[1:])),
        "share_waiting": round(sum(waits[1:]) / sum(totals[1:]), 4),
    }


def feeding(scratch: Path) -> tuple[dict, bool]:
    photos = load(write_set(scratch / "photos", PHOTO, 1000, "folder"), purpose="test").test
    small = load(write_set(scratch / "small", (32, 32), 4000, "folder"), purpose="test").test
    found = {
        "streamed 224×224": feed(photos, "resnet18", 16, 12),
        "cached 32×32": feed(small, "spiking-convnet", 64, 40),
    }
    return found, all(one["share_waiting"] <= MOST_WAITING for one in found.values())


def cache(source: str) -> tuple[dict, bool]:
    result = {}
    for key in ("first_seconds", "second_seconds"):
        start = time.perf_counter()
        result["data"] = load(source).name
        result[key] = round(time.perf_counter() - start, 2)
    return result, True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["scaling", "feeding", "cache", "epoch"])
    parser.add_argument("data", nargs="?", default="fashion-mini-events")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPIKEPROOF_CACHE"] = f"{scratch}/cache"
        if arguments.part == "epoch":
            print(json.dumps(epoch(arguments.data)))
            return 0
        measure = {"scaling": scaling, "feeding": feeding, "cache": lambda _: cache(arguments.data)}
        result, is_met = measure[arguments.part](Path(scratch))
    results.update(
        "data/loading", {"torch": torch.__version__, "cores": os.cpu_count(), arguments.part: result}
    )
    print(json.dumps(result, indent=2, ensure_ascii=False))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
