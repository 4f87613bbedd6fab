"""The comparison on a GPU, where a step is so short that how its kernels are launched matters as much.

python -m benchmarks.speed.gpu
"""

import argparse
import gc
import json
import tempfile
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from benchmarks.speed import networks, peers
from benchmarks.speed.networks import PEERS, SpikingJelly
from benchmarks.speed.steps import Step, attack_step, interleaved, require_close, training_step
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.running.captured import CapturingAdapter
from spikeproof.defenses import base
from spikeproof.devices import repeatable_convolutions
from spikeproof.nn.backend import kernel_name
from spikeproof.nn.gradients import ASSG, GradientRun
from spikeproof.records.atomic import write_json
from spikeproof.runs.recipe import Recipe
from spikeproof.training.update import Updater

NETWORKS = ("spiking-convnet", "spiking-vgg11")
ROUNDS, STEPS_PER_TIMING = 5, 10
AUDITED = 200


def as_trained(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    """The step of `spikeproof train` itself."""
    update = Updater(Recipe(learning_rate=0, cuda_graph=True), model.train(), [])
    step = base.Step(model, x, x, y, Threat("linf", 0), torch.Generator(x.device), per_step_loss=False)
    return repeatable_convolutions()(lambda: update(step))


def as_audited(model: Adapter, x: Tensor, y: Tensor, approximate: bool) -> Step:
    """`attack_step` as an audit takes it: in a search, or else in a named attack."""
    target = Target(model, x, y, Threat("linf", 0), Access(Route(ASSG()), approximate=approximate))
    return lambda: (x + target.gradient(x, partial(margin, y=y)).gradient.sign() / 255).clamp(0, 1)


def audits(network: str) -> dict:
    """Whole `standard` audits of one briefly trained run, with CUDA graphs and without."""
    data = spikeproof.load_data("fashion-mini", size=32)
    sides = {
        "spikeproof": nullcontext,
        "launched": partial(patch, "spikeproof.auditing.audit.with_captures", lambda model, *_: model),
    }
    with tempfile.TemporaryDirectory() as folder:
        run = spikeproof.train(
            folder, data=data, model=network, defense="at", epochs=2, eps=0.05, gtc_batches=0
        )
        model, found = run.load().cuda(), {}
    x, y = data.test.take(slice(AUDITED)), data.test.labels[:AUDITED]
    spikeproof.audit(model, x[:20], y[:20], 0.05, level="quick")  # This compiles the kernels.
    for side, switched in sides.items():
        with switched():
            record = spikeproof.audit(model, x, y, 0.05).record
        found[side] = {"seconds": round(record.seconds, 1), "audited": record.robust.accuracy}
    return found


def capturing(work: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    gc.collect()
    with torch.cuda.graph(graph, stream=stream):
        work()
    # The graph does not keep alive the tensors that `work` reads.
    return lambda _=work: graph.replay()


def graphed_training_step(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    """As in ours: the passes are one CUDA graph, and the optimizer follows it."""
    optimizer = torch.optim.SGD(model.train().parameters(), 0.0, 0.9, weight_decay=5e-4, foreach=True)

    def passes() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    replay = capturing(passes)
    return lambda: (replay(), optimizer.step())


def timed(steps: dict[str, Step]) -> dict[str, float]:
    """Several steps to a timing, so that launching overlaps with running as it does in a loop."""
    loops = {name: lambda s=step: [s() for _ in range(STEPS_PER_TIMING)] for name, step in steps.items()}
    return {name: round(ms / STEPS_PER_TIMING, 3) for name, ms in interleaved(loops, ROUNDS, "cuda").items()}


def measure(network: str) -> dict:
    def ours() -> nn.Module:
        return networks.ours(network, device="cuda")

    x, y = networks.batch(device="cuda")
    assert kernel_name(ours(), "cuda") == "triton"
    with repeatable_convolutions(full_precision=True):
        gaps = {name: peers.gaps(name, ours(), x, y) for name in PEERS}
        attacker, peer = ours(), SpikingJelly(ours()).under(peer_run := GradientRun("assg"))
        gaps["attack"] = peers.attack_gap(attacker, run := GradientRun("assg"), peer, peer_run, x, y)
        with (plain := Adapter(ours())).prepared(x):
            replaying = CapturingAdapter(plain, len(x), 2 * len(x))
            attack = timed(
                {
                    "spikeproof": as_audited(replaying, x, y, approximate=True),
                    "spikeproof-float32": as_audited(replaying, x, y, approximate=False),
                    "spikeproof-launched": attack_step(attacker, run, x, y),
                    "spikingjelly": attack_step(peer, peer_run, x, y),
                }
            )
            replaying.release()
        assert not plain.notes, plain.notes
    with repeatable_convolutions():
        memory = peers.memory(network, ROUNDS, "cuda")["mib"]
    # The peers may let cuDNN search for its fastest algorithms, which `spikeproof train` gives up to be repeatable.
    torch.backends.cudnn.benchmark = True
    losses = [F.cross_entropy(m(x), y).detach().view(1, 1) for m in (SpikingJelly(ours()).compiled(), ours())]
    gaps["spikingjelly-compiled"] = {"loss": require_close("The compiled losses", *losses, 2e-2)}
    steps = {
        "floor": capturing(networks.floor(ours(), x)),
        "spikeproof": as_trained(ours(), x, y),
        "spikeproof-launched": repeatable_convolutions()(training_step(ours(), x, y)),
        "spikingjelly-compiled-graph": graphed_training_step(SpikingJelly(ours()).compiled(), x, y),
        "spikingjelly-graph": graphed_training_step(SpikingJelly(ours()), x, y),
        "spikingjelly-compiled": training_step(SpikingJelly(ours()).compiled(), x, y),
        **{name: training_step(make(ours()), x, y) for name, make in PEERS.items()},
    }
    packages = ("torch", "triton", "spikingjelly", "snntorch", "norse")
    machine = "; ".join([torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in packages)])
    found = {"training": timed(steps), "attack": attack}
    found |= {"audit": audits(network)} if network == NETWORKS[0] else {}
    return {**found, "mib": memory, "gaps": gaps, "machine": machine}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed.gpu", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--out", type=Path, default=results.path("speed/gpu"))
    arguments = parser.parse_args()
    records = json.loads(arguments.out.read_text(encoding="utf-8")) if arguments.out.exists() else {}
    for name in arguments.networks:
        records[name] = measure(name)
        print(name, json.dumps(records[name]))
        write_json(arguments.out, results.VERSION | records)
