"""The published data sets: their files, checksums, and the folders that other tools keep them in."""

from dataclasses import dataclass

from spikeproof.data.named.downloads import Remote


@dataclass(frozen=True)
class Published:
    """A copy's folder goes by the `title` or by one of the `aliases`, and `marks` are patterns that show it to be one.

    `size` counts the samples of the whole set, where its reader does not, and `sensor` is a camera's (H, W).
    """

    title: str
    marks: tuple[str, ...]
    remotes: tuple[Remote, ...] = ()
    aliases: tuple[str, ...] = ()
    manual: str = ""
    size: int | None = None
    sensor: tuple[int, int] | None = None


IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
MNIST_MD5 = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
CIFAR10_DVS_FILES = {
    "airplane": (7712788, "0afd5c4bf9ae06af762a77b180354fdd"),
    "automobile": (7712791, "8438dfeba3bc970c94962d995b1b9bdd"),
    "bird": (7712794, "a9c207c91c55b9dc2002dc21c684d785"),
    "cat": (7712812, "52c63c677c2b15fa5146a8daf4d56687"),
    "deer": (7712815, "b6bf21f6c04d21ba4e23fc3e36c8a4a3"),
    "dog": (7712818, "f379ebdf6703d16e0a690782e62639c3"),
    "frog": (7712842, "cad6ed91214b1c7388a5f6ee56d08803"),
    "horse": (7712851, "e7cbbf77bec584ffbf913f00e682782a"),
    "ship": (7712836, "41c7bd7d6b251be82557c6cce9a7d5c9"),
    "truck": (7712839, "89f3922fd147d9aeff89e76a2b0b70a7"),
}
NMNIST_FILES = {
    "train.zip": ("39c25547-014b-4137-a934-9d29fa53c7a0", "20959b8e626244a1b502305a9e6e2031"),
    "test.zip": ("05a4d654-7e03-4c15-bdfa-9bb2bcbea494", "69ca8762b2fe404d9b9bad1103e97832"),
}
MENDELEY = "https://data.mendeley.com/public-files/datasets/468j46mzdv/files"


def _idx(site: str, checksums: tuple[str, ...]) -> tuple[Remote, ...]:
    return tuple(Remote(name, f"{site}/{name}", md5) for name, md5 in zip(IDX_FILES, checksums, strict=True))


def _cifar(name: str, md5: str) -> tuple[Remote, ...]:
    return (Remote(name, f"https://www.cs.toronto.edu/~kriz/{name}", md5),)


PUBLISHED = {
    "mnist": Published(
        "MNIST",
        size=70_000,
        marks=("*-ubyte*",),
        remotes=_idx("https://ossci-datasets.s3.amazonaws.com/mnist", MNIST_MD5),
    ),
    "fashion-mnist": Published(
        "Fashion-MNIST",
        size=70_000,
        marks=("*-ubyte*",),
        remotes=_idx("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com", FASHION_MD5),
    ),
    "cifar10": Published(
        "CIFAR-10",
        marks=("cifar-10-batches-*", "cifar-10-*.tar.gz", "data_batch_1*"),
        remotes=_cifar("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    ),
    "cifar100": Published(
        "CIFAR-100",
        marks=("cifar-100-binary", "cifar-100-python", "cifar-100-*.tar.gz", "fine_label_names.txt"),
        remotes=_cifar("cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"),
    ),
    "imagenet": Published(
        "ImageNet",
        size=1_331_167,
        aliases=("ImageNet1k", "ILSVRC2012"),
        marks=("val*/n[0-9]*", "train/n[0-9]*", "data/*-of-*.parquet", "*-of-*.parquet"),
        manual="Either accept the terms at https://huggingface.co/datasets/ILSVRC/imagenet-1k and put its "
        "data/train-*.parquet and data/validation-*.parquet in {folder}; or register at https://image-net.org, "
        "fetch ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and ILSVRC2012_devkit_t12.tar.gz, and sort them "
        "into {folder}/train/<wnid>/ and {folder}/val/<wnid>/, as torchvision.datasets.ImageNet does.",
    ),
    "cifar10-dvs": Published(
        "CIFAR10-DVS",
        size=10_000,
        sensor=(128, 128),
        marks=("airplane/*.aedat*", "airplane/*.npz", "airplane.zip", "CIFAR10DVS.zip"),
        remotes=tuple(
            Remote(f"{name}.zip", f"https://ndownloader.figshare.com/files/{number}", md5)
            for name, (number, md5) in CIFAR10_DVS_FILES.items()
        ),
    ),
    "dvs-gesture": Published(
        "DVS-Gesture",
        size=1_464,
        sensor=(128, 128),
        aliases=("DVS128Gesture",),
        marks=(
            "trials_to_train.txt",
            "DvsGesture/trials_to_train.txt",
            "DvsGesture.tar.gz",
            "train/*/user*.npz",
            "ibmGesture*/user*/*.npy",
        ),
        manual="Fetch DvsGesture.tar.gz (MD5 8a5c71fb11e24e5ca5b11866ca6c00a1) from "
        "https://ibm.ent.box.com/s/3hiq58ww1pbbjrinh367ykfdf60xsfm8/folder/50167556794 and put it in {folder}.",
    ),
    "n-mnist": Published(
        "N-MNIST",
        size=70_000,
        sensor=(34, 34),
        marks=("[Tt]rain/[0-9]/*.bin", "train/[0-9]/[0-9]*.npz", "[Tt]rain.zip"),
        remotes=tuple(
            Remote(name, f"{MENDELEY}/{key}/file_downloaded", md5)
            for name, (key, md5) in NMNIST_FILES.items()
        ),
    ),
}
