"""How loading scales, and whether it keeps a model fed."""

from benchmarks import results
from docs.generate.markdown import table


def scaling() -> str:
    rows = (
        [name, f"{run['images']:,}", run["megabytes"] + run["workers_megabytes"], f"{run['seconds']:.1f}"]
        for name, found in results.read("data/loading")["scaling"].items()
        for run in (found["small"], found["large"])
    )
    return table(["Set", "Images", "Peak memory, MB", "Seconds"], rows)


def feeding() -> str:
    rows = (
        [
            name,
            f"`{found['model']}`",
            found["batch"],
            *(f"{found[f'{part}_images_per_second']:,}" for part in ("loader", "training")),
            f"{found['share_waiting']:.1%}",
        ]
        for name, found in results.read("data/loading")["feeding"].items()
    )
    return table(["Data", "Model", "Batch", "Images/s, loader alone", "Images/s, training", "Waiting"], rows)


def cache() -> str:
    found = results.read("data/loading")["cache"]
    first, second = found["first_seconds"], found["second_seconds"]
    return f"{found['data']} loads in {first:.1f} s the first time, and in {second:.1f} s from the cache."
