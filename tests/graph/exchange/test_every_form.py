"""Each kind of neuron and layer is folded, rounded, and written to NIR and to C."""

import re
import shutil
import subprocess

import pytest
import torch

from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError
from spikeproof.graph import layers
from spikeproof.graph.bounds.proof import prove
from spikeproof.graph.export import Shipment, export
from spikeproof.graph.folding import fold
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.nir.network import load_nir
from tests.graph.exchange import built
from tests.graph.exchange.compiling import STRICT, compiled
from tests.graph.exchange.networks import SOFT, exported, images, lively

NAMES = [*built.NEURONS, *built.LAYERS]
NOT_IN_NIR = {"withheld": "holds a spike", "max pooling": "max pooling", "transposed": "moves entries"}
needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def rounded(name, frames, bits=8):
    model, x = built.network(name, frames), built.samples(frames)
    return model, integer_network(model, x.shape[1:], bits), x


def threats(frames):
    if frames:
        return [Threat("shift", 1, 0.0, float("inf")), Threat("linf", 0.0, 0.0, float("inf"))]
    return [Threat("linf", 1 / 255), Threat("linf", 4 / 255)]


@pytest.mark.parametrize("name", NAMES)
def test_folding_keeps_the_logits_and_eight_bits_come_close(name):
    model, whole, x = rounded(name, frames=True)
    expected = model.double()(x.double())
    torch.testing.assert_close(fold(model.graph())(x.double()), expected, rtol=0, atol=1e-9)
    assert (whole(x) - expected).abs().mean() < 0.2 * expected.std(0).mean()


@pytest.mark.parametrize("name", NAMES)
def test_a_nir_file_has_the_logits_and_the_certificate_of_its_network(tmp_path, name):
    pytest.importorskip("nir")
    frames = NAMES.index(name) % 2 == 1
    model, whole, x = rounded(name, frames, bits=5)
    y, out = whole(x).argmax(1), tmp_path / "net.nir"
    if name in NOT_IN_NIR:
        with pytest.raises(InputError, match=rf"layer\d.* {NOT_IN_NIR[name]}.* ends in \.c"):
            exported(model, x[:4], out)
        return
    exported(model, x[:4], out)
    assert ((load_nir(out)(x) - model(x)).abs().amax(1) < 1e-4).double().mean() > 0.9
    done = export(Shipment(whole, whole, same_proof=False), x[:4], y[:4], out, overwrite=True)
    read = load_nir(out)
    assert all(
        node.layer.weight.abs().max() <= 15 for node in read.graph().nodes if hasattr(node.layer, "weight")
    )
    assert done.keeps_proof == read.graph().whole_numbers == (name not in ("peak", *LEAKY))
    if done.keeps_proof:
        torch.testing.assert_close(read(x), whole(x), rtol=0, atol=1e-12)
        for threat in threats(frames):
            assert prove(read, x, y, threat).certified.equal(prove(whole, x, y, threat).certified)


LEAKY = [name for name, neuron in built.NEURONS.items() if torch.as_tensor(neuron.leak).min() < 1]


def assert_c_agrees(folder, whole, x, frames, *flags):
    """Gives the share of the proofs that succeed."""
    exported(whole, x[:2], folder / "net.c", overwrite=True)
    check, logits, scale, shares = compiled(folder, *flags), whole(x), 1 if frames else 255, []
    for threat in threats(frames):
        found, proved, theirs = check(
            (x * scale).round(), logits.argmax(1), threat.norm, round(threat.eps * scale)
        )
        torch.testing.assert_close(theirs, logits, rtol=1e-14, atol=0)
        assert found.equal(logits.argmax(1)) and proved.equal(prove(whole, x, found, threat).certified)
        shares.append(proved.double().mean())
    return sum(shares) / len(shares)


@needs_compiler
@pytest.mark.parametrize("name", NAMES)
def test_a_c_file_has_the_logits_and_the_certificate_of_its_network(tmp_path, name):
    frames = NAMES.index(name) % 2 == 0
    _, whole, x = rounded(name, frames, bits=(4, 8, 12)[NAMES.index(name) % 3])
    assert 0 < assert_c_agrees(tmp_path, whole, x, frames) < 1


@needs_compiler
def test_a_c_file_saturates_as_its_network_does_and_overflows_nowhere(tmp_path):
    shape = (3, 2, 8, 8)
    whole, x = integer_network(lively(neuron=SOFT, shape=shape), shape, 8), images(8, shape)
    x = torch.cat([x, x * 500, torch.full_like(x[:1], 32767)])
    assert_c_agrees(tmp_path, whole, x, True, "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
    with pytest.raises(subprocess.CalledProcessError):
        compiled(tmp_path)(x[:1] - 1, torch.zeros(1, dtype=torch.long), "shift", 1)


@needs_compiler
def test_a_c_file_needs_nothing_and_keeps_names_as_text(tmp_path):
    _, whole, x = rounded("soft", frames=False)
    names = ['*/ "; int x; /*', "a\\\n??/\0", "größe%s"]
    whole.nodes = tuple(type(node)(**vars(node) | {"name": names[0] + names[1]}) for node in whole.nodes)
    export(Shipment(whole, whole, names[0], None, names), x[:2], torch.zeros(2), tmp_path / "net.c")
    source = (tmp_path / "net.c").read_text("ascii")
    assert re.findall("#include.*", source) == ["#include <stdint.h>"] and not re.search(
        "float|double ", source
    )
    for proof in ("-UNET_NO_PROOF", "-DNET_NO_PROOF"):
        subprocess.run(
            ["gcc", *STRICT, proof, "-Os", "-ffreestanding", "-fno-stack-protector", "-c", "net.c"],
            cwd=tmp_path,
            check=True,
        )
        assert not subprocess.check_output(["nm", "-u", "net.o"], cwd=tmp_path)
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "net.c"\n'
        'int main(void) { for (int c = 0; c < 3; c++) printf("%s|", net_class_names[c]); return !puts(net_name); }\n'
    )
    subprocess.run(["gcc", *STRICT, "names.c", "-o", "names"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "names"]).decode()
    assert printed == "|".join([*names, names[0]]).replace("\0", "") + "\n"


def of_one_step(add):
    """Weights stand between the spikes and a layer that reads single steps."""
    add.conv(3)
    add(layers.Fire(built.NEURONS["soft"], 1))
    add.conv(3)
    add(layers.MaxPool((2, 2), (2, 2), (0, 0), (1, 1), False))
    add(layers.Fire(built.NEURONS["soft"], 1))
    add.dense(built.CLASSES)
    return add.done(layers.Total(1, mean=True))


def of_membranes(add):
    """A layer weighs the membranes of neurons that lose no charge."""
    add.conv(3)
    add(layers.Integrate(built.NEURONS["soft"], built.STEPS))
    add.conv(3)
    add.fire()
    add.dense(built.CLASSES)
    return add.done()


def with_a_deep_floor(add):
    add.conv(3)
    add.fire(built.NEURONS["soft"]._replace(floor=-1e9))
    add.dense(built.CLASSES)
    return add.done()


@needs_compiler
@pytest.mark.parametrize("make", [of_one_step, of_membranes, with_a_deep_floor])
def test_a_c_file_proves_no_more_than_its_network_in_unusual_forms(tmp_path, make):
    whole = integer_network(make(built.Builder(frames=False)), built.IMAGE, 8)
    assert 0 < assert_c_agrees(tmp_path, whole, built.samples(frames=False), False) < 1
