"""Cut the packaged `fashion-mini` from Fashion-MNIST: the first 600 + 100 images of each class.

python scripts/cut_fashion_mini.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np

OUT = Path(__file__).parents[1] / "src/spikeproof/data/named/fashion_mini/images.npz"
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def cut(folder: Path, prefix: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header:
        ]

    images, labels = read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8)
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
    return images[chosen], labels[chosen]


if __name__ == "__main__":
    source = Path(sys.argv[1])
    (x_train, y_train), (x_test, y_test) = cut(source, "train", 600), cut(source, "t10k", 100)
    np.savez_compressed(OUT, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, classes=CLASSES)
