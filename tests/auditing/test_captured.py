"""An audit's way on a GPU, with stand-ins for the graphs and the memory. tests/gpu has the real ones."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access
from spikeproof.auditing.running import captured as replaying
from spikeproof.auditing.running.captured import FALLBACK, CapturingAdapter
from spikeproof.auditing.setup import inspection, memory
from spikeproof.models.classifier import Normalize
from spikeproof.nn.gradients import ASSG, PDSG
from tests.attacks import bench
from tests.auditing import capturing
from tests.auditing.test_folders import findings
from tests.auditing.toys import Tricked, linear
from tests.devices import capture

ADAPTIVE = Access(Route(ASSG()))


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(replaying, "LAUNCHES_BEFORE_CAPTURE", 1)
    return capture.install(monkeypatch)


def give_room(monkeypatch, samples):
    monkeypatch.setattr(inspection, "room_for", lambda *_: samples)


def short_audit(model, **options):
    x = bench.inputs(count=12)
    y = bench.labels(bench.spiking(), x)
    return spikeproof.audit(model, x, y, eps=0.003, attacks="pgd7", gradient="assg", **options)


@pytest.mark.parametrize("case", capturing.CASES)
def test_replayed_passes_have_the_bits_of_launched_ones(case, graphs):
    make, access = capturing.CASES[case]
    expected, _ = capturing.walk(model := make(), [access], room=0)
    assert not graphs and expected[-3].any()
    found, adapter = capturing.walk(model, [access], room=100)
    assert not adapter.notes and sum(graph.replays - 1 for graph in graphs) >= 10
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_attacks_that_take_turns_see_what_they_would_without_padding_or_graphs(graphs):
    """Two share their graphs and not their statistics. There is little room, so graphs come and go."""
    routes = Route(ASSG()), Route(ASSG()), Route(ASSG(), detach_reset=True), Route(PDSG())
    model, accesses = bench.spiking().double(), [Access(route) for route in routes]
    found, adapter = capturing.walk(model, accesses, room=24)
    torch.testing.assert_close(found, capturing.walk(model, accesses)[0])
    assert not adapter.notes and any(graph.calls is None for graph in graphs)
    assert 0 < sum(len(captured.x) for captured in adapter._passes.values()) <= 24


def reads_a_value(self, x, real=Normalize.forward):
    return real(self, x) * (x.max().item() < 2)


def keeps_a_value(self, x, real=Normalize.forward):
    """Python sees the input behind PyTorch's back, so a graph holds what it saw at the capture."""
    return real(self, x) * (1 + float(x.detach().numpy().any()))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (Normalize, "forward", reads_a_value, "waits for the device"),
        (Normalize, "forward", keeps_a_value, "differed"),
        (capture.Graph, "replay", lambda _: None, "differed"),
        (replaying._CapturedPass, "backward", lambda self, up: self.x[: len(up)] * 0, "differed"),
    ],
)
def test_a_graph_that_fails_or_differs_is_given_up(owner, name, fault, reason, graphs, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    found, adapter = capturing.walk(model := bench.spiking(), [ADAPTIVE], room=100)
    torch.testing.assert_close(found, capturing.walk(model, [ADAPTIVE], room=0)[0], rtol=0, atol=0)
    assert [note.startswith(FALLBACK) and reason in note for note in adapter.notes] == [True]
    assert all(graph.calls is None for graph in graphs)


def test_a_gradient_of_an_overwritten_pass_is_refused(graphs):
    x, plain = bench.inputs().requires_grad_(), Adapter(bench.spiking())
    with plain.prepared(x):
        adapter = CapturingAdapter(plain, 8, 100)
        _, earlier, _ = (adapter.forward(x) for _ in range(3))
        with pytest.raises(RuntimeError, match="overwritten"):
            earlier.sum().backward()


def test_an_audit_finds_the_same_with_graphs_and_frees_them(graphs, monkeypatch):
    expected = short_audit(model := bench.spiking(), batch_size=8)
    give_room(monkeypatch, 15)
    found = short_audit(model)
    assert 0 < found.robust.accuracy < 1 and findings(found.record) | {"fingerprint": ""} == findings(
        expected.record
    ) | {"fingerprint": ""}
    assert sum(graph.replays for graph in graphs) > 10 and all(graph.calls is None for graph in graphs)


def test_wrong_replays_change_no_score_and_a_fallback_is_recorded(graphs, monkeypatch):
    give_room(monkeypatch, 15)
    with monkeypatch.context() as patch:
        patch.setattr(capture.Graph, "replay", lambda _: None)
        assert any(note.startswith(FALLBACK) for note in short_audit(bench.spiking()).notes)
    monkeypatch.setattr(CapturingAdapter, "forward", lambda self, x: self.deployed(x).roll(1, 1))
    saved = (result := short_audit(model := bench.spiking())).adversarial
    right = bench.labels(model, torch.as_tensor(saved.x)) == torch.as_tensor(saved.y)
    assert 0 < result.robust.accuracy == pytest.approx(right.double().mean())


@pytest.mark.parametrize("obstacle", ["hook", "foreign", "batch statistics", "autocast"])
def test_no_graph_where_a_replay_or_padding_would_change_something(obstacle, monkeypatch):
    give_room(monkeypatch, 15)
    monkeypatch.setattr(replaying, "CapturingAdapter", None)
    model = spikeproof.build("convnet", shape=bench.IMAGE, classes=5, width=0.25)
    if obstacle == "hook":
        model.layers.head.register_forward_hook(lambda *_: None)
    for norm in model.modules():
        if obstacle == "batch statistics" and isinstance(norm, nn.BatchNorm2d):
            norm.running_mean = norm.running_var = None
    with torch.autocast("cpu") if obstacle == "autocast" else nullcontext():
        x = bench.inputs(count=4)
        model = nn.Sequential(model) if obstacle == "foreign" else model
        assert spikeproof.audit(model, x, bench.labels(model.eval(), x), attacks="fgsm").batch_size == 8


@pytest.mark.parametrize(("free", "size"), [(0, 2), (700, 64), (1000, 128), (10**6, 512)])
def test_a_pass_takes_at_most_an_eighth_of_the_free_memory(free, size, monkeypatch):
    """Each of the 4 samples needs 1 byte, and 24 bytes lie unused in PyTorch's cache."""
    figures = {"memory_allocated": 50, "max_memory_allocated": 54, "memory_reserved": 74}
    for name, value in {**figures, "mem_get_info": (free, 10**9), "reset_peak_memory_stats": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    model, x, _ = linear(samples=4)
    (on_gpu := Adapter(model)).device = torch.device("cuda")
    room = memory.room_for(on_gpu, x, Route(), False)
    assert memory.batch_size_for(Adapter(model), x, room) == size
    assert memory.room_for(Adapter(model), x, Route(), False) == 0


def test_the_usual_batch_size_serves_on_a_cpu_and_where_a_larger_one_may_not(monkeypatch):
    model, x, y = linear(samples=8)

    def size(model, **options):
        return spikeproof.audit(model, x, y, attacks="fgsm", **options).batch_size

    assert size(model) == 64
    give_room(monkeypatch, 300)
    assert (size(model), size(model, batch_size=5), size(model, source=model)) == (256, 5, 64)
    assert size(Tricked(model, lambda x: x + torch.zeros(200, 1, 1, 1)[: len(x)])) == 64


@pytest.mark.usefixtures("blank_pages")
def test_a_stored_audit_keeps_its_batch_size_whatever_the_memory(tmp_path, monkeypatch):
    model, x, y = linear(samples=20)

    def audit(room, out, **options):
        give_room(monkeypatch, room)
        return spikeproof.audit(model, x, y, attacks="pgd", out=tmp_path / out, **options)

    for out in "ab":
        assert not audit(8, out, minutes=1e-9).complete
    with pytest.raises(spikeproof.InputError, match="began at a batch size of 8"):
        audit(8, "a", batch_size=64)
    assert audit(8, "b", batch_size=64, overwrite=True).batch_size == 64
    resumed = audit(500, "a")
    assert (resumed.complete, resumed.batch_size) == (True, 8)
    assert audit(0, "a").record == resumed.record
