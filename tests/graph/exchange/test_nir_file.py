"""Files that are damaged, oversized or not NIR."""

import sys

import numpy as np
import pytest

from spikeproof.errors import InputError
from spikeproof.graph.nir import file as nir_file
from spikeproof.graph.nir.network import load_nir
from tests.graph.exchange.graphs import chain, full, integrate_and_fire, nir, stored

h5py = pytest.importorskip("h5py")
WEIGHT = "node/nodes/n0/weight"


@pytest.fixture
def path(tmp_path):
    nir.write(tmp_path / "net.nir", chain([2], nir.Linear(full(1, 3, 2)), integrate_and_fire(3)))
    return tmp_path / "net.nir"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("node/nodes/n1/type", "Izhikevich", "'n1' has the unknown type 'Izhikevich'"),
        ("node/type", "LIF", "lone LIF node"),
        ("node", None, "no group named node"),
        ("node/edges", None, "damaged"),
        ("node/edges", [["input", "gone"]], "'gone', which the graph lacks"),
        ("node/edges", [["input", "n0"]] * 2, "edge twice"),
        ("node/nodes/n1/r", np.ones(4), "IF node 'n1' is malformed"),
        (WEIGHT, None, "Linear node 'n0' is malformed"),
        (WEIGHT, np.full((3, 2), np.nan), "not finite"),
        (WEIGHT, np.full((3, 2), 1e300), "not finite in float32"),
        (WEIGHT, np.ones((3, 2), complex), "no real numbers"),
        ("node/nodes/n1/v_threshold", np.full(3, np.inf), "not finite"),
        ("node/nodes/input/shape", np.ones(101, int), "more axes than the limit of 8"),
        (WEIGHT, "text", "Linear node 'n0' is malformed"),
        (WEIGHT, h5py.ExternalLink("other.h5", "weight"), "is a link"),
        ("node/metadata/spikeproof/steps", -1, "metadata"),
    ],
)
def test_a_changed_entry_is_named(path, key, value, message):
    with h5py.File(path, "r+") as file:
        file.pop(key, None)
        if value is not None:
            file[key] = value
    with pytest.raises(InputError, match=message):
        load_nir(path)


@pytest.mark.parametrize(
    ("side", "dtype", "limit"), [(1 << 20, "f4", "1,024 MiB"), (1 << 13, h5py.string_dtype(), "40,000 edges")]
)
def test_a_small_file_that_declares_a_huge_array_is_not_unpacked(path, side, dtype, limit):
    with h5py.File(path, "r+") as file:
        del file[WEIGHT]
        file.create_dataset(WEIGHT, shape=(side, side), dtype=dtype, chunks=(64, 64))
    with pytest.raises(InputError, match=f"limit of {limit}"):
        load_nir(path)


@pytest.mark.parametrize(
    ("key", "settings", "limit"),
    [
        (WEIGHT, {"shape": (2 * 10**7,), "chunks": (1,)}, "131,072 chunks"),
        (WEIGHT, {"shape": (3, 2), "chunks": (1 << 15, 1 << 15), "maxshape": (None, None)}, "1,024 MiB"),
        ("node/nodes/input/shape", {"shape": (2 * 10**8,), "chunks": (1 << 20,)}, "8"),
    ],
)
def test_a_small_file_that_would_take_much_memory_is_not_unpacked(path, key, settings, limit):
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, dtype="i1", **settings)
    with pytest.raises(InputError, match=f"limit of {limit}"):
        load_nir(path)


def test_a_group_that_holds_itself_is_refused(path):
    with h5py.File(path, "r+") as file:
        file["node/nodes/again"] = file["node"]
    with pytest.raises(InputError, match="nested more than"):
        load_nir(path)


def test_too_many_nodes_are_refused(path, monkeypatch):
    monkeypatch.setattr(nir_file, "MAX_NODES", 3)
    with pytest.raises(InputError, match="limit of 3 nodes"):
        load_nir(path)


@pytest.mark.parametrize("kept", [0, 100, 3000, -200])
def test_a_file_cut_short_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged, or is no NIR file"):
        load_nir(path)


def test_a_missing_extra_is_named(monkeypatch):
    content = stored(chain([1]))
    monkeypatch.setitem(sys.modules, "nir", None)
    with pytest.raises(InputError, match=r"spikeproof\[nir\]"):
        nir_file.read_graph(content)
