"""Ties, chance, the number of classes and doubtful weights are said, in the terminal, record and report."""

import json
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import spikeproof
from tests.auditing.toys import Tricked, check

Y = torch.arange(24) % 4
X = 0.1 + 0.7 * torch.eye(4)[Y]
SHORT = {"eps": 0.01, "attacks": "fgsm"}
FACTORY = f"{__name__}:build"


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 4, bias=False))


def perfect():
    return nn.Flatten()


def noted(result, text):
    return any(text in note for note in result.notes)


def test_ties_are_counted_and_the_accuracy_without_them_is_given():
    silent_for_two = Tricked(perfect(), after=lambda z: (z - 0.5).relu() * torch.tensor([0, 0, 1, 1]))
    result = spikeproof.audit(silent_for_two, X, Y, **SHORT)
    assert result.clean.accuracy == 0.75 and result.ties.clean == result.ties.attacked == 0.5
    assert noted(result, "On 50.0% of the clean inputs") and noted(result, "50.0% in place of 75.0%")
    assert noted(result, "of the attacked inputs")


def test_a_sound_model_gets_no_note():
    result = spikeproof.audit(perfect(), X, Y, **SHORT)
    assert result.ties.clean == 0 and not result.notes


@pytest.mark.parametrize("samples", [8, 24])
def test_a_model_near_chance_is_warned_of_before_any_attack(samples, tmp_path):
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="no better than chance"):
        spikeproof.audit(perfect(), X[:samples], Y[:samples] // 4, out=tmp_path / "audit", **SHORT)
    assert not list(tmp_path.iterdir())


def test_more_outputs_than_classes_are_noted_and_fewer_are_refused():
    result = spikeproof.audit(perfect(), X[Y < 3], Y[Y < 3], **SHORT)
    assert result.clean.accuracy == 1 and noted(result, "4 outputs and the data has 3 classes")
    with pytest.raises(spikeproof.InputError, match=r"4 classes.* 3 outputs"):
        spikeproof.audit(Tricked(perfect(), after=lambda z: z[:, :3]), X, Y, **SHORT)


@pytest.mark.filterwarnings("ignore:Clean accuracy")
def test_a_population_code_is_not_trusted_until_it_is_named():
    model = Tricked(perfect(), after=lambda z: z.repeat_interleave(5, 1) * torch.linspace(1, 2, 5).repeat(4))
    doubt = check(spikeproof.audit(model, X, Y, **SHORT), "classes")
    assert doubt.in_doubt and "20 outputs for 4 classes" in doubt.detail and "--population" in doubt.remedy
    assert spikeproof.audit(model, X, Y, population=True, **SHORT).robust.accuracy == 1
    with pytest.raises(spikeproof.InputError, match="has 20 and the data has 3 classes"):
        spikeproof.audit(model, X[Y < 3], Y[Y < 3], population=True, **SHORT)


@pytest.fixture
def audit(cli, tmp_path):
    """The terminal's text, the record and the report of a short audit, or the refusal."""
    np.savez(tmp_path / "test.npz", x=X.numpy(), y=Y.numpy())

    def run(target, *flags, data=tmp_path / "test.npz"):
        out = tmp_path / "audit"
        done = cli("audit", target, "--data", data, "--attacks", "fgsm", "--out", out, "--overwrite", *flags)
        if done.status:
            return done.err
        record = json.loads((out / "audit.json").read_text())
        texts = done.out, " ".join(record["notes"]), (out / "report.html").read_text()
        return record["clean"]["accuracy"], texts

    return run


def test_a_test_folder_that_lacks_a_class_gives_the_true_figure_or_both_counts(audit, tmp_path):
    for folder, names in {"numbers": "0123", "names": "abcd"}.items():
        for label in (0, 2, 3):
            (place := tmp_path / folder / names[label]).mkdir(parents=True)
            Image.fromarray((255 * X[label]).byte().view(2, 2).numpy()).save(place / "one.png")
    assert audit(f"{__name__}:perfect", data=tmp_path / "numbers")[0] == 1
    refusal = audit(f"{__name__}:perfect", data=tmp_path / "names")
    assert "3 classes" in refusal and "4 outputs" in refusal
    assert audit(f"{__name__}:perfect", "--set", "dataset.classes=a,b,c,d", data=tmp_path / "names")[0] == 1


def test_forgotten_weights_are_noted(audit):
    assert all("No --weights was given" in text for text in audit(FACTORY)[1])


def test_a_second_set_of_weights_is_noted_and_can_be_chosen(audit, tmp_path):
    last, averaged = torch.diag(torch.tensor([1.0, 1, 1, -1])), torch.eye(4)
    torch.save({"model": {"1.weight": last}, "model_ema": {"1.weight": averaged}}, path := tmp_path / "w.pt")
    clean, texts = audit(FACTORY, "--weights", path)
    assert clean == 0.75 and all("model_ema" in text for text in texts)
    assert audit(FACTORY, "--weights", path, "--weights-key", "model_ema")[0] == 1


def test_an_unfinished_run_is_noted(audit, tmp_path):
    x = X.view(-1, 1, 2, 2).numpy()
    np.savez(data := tmp_path / "images.npz", x_train=x, y_train=Y.numpy(), x_test=x, y_test=Y.numpy())
    spikeproof.train(model=FACTORY, data=data, epochs=2, out=(run := tmp_path / "run"))
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().splitlines(keepends=True)[0])
    assert all("1 of 2 epochs" in text for text in audit(run, "--code", FACTORY, data=data)[1])


@pytest.mark.filterwarnings("ignore:Clean accuracy")
@pytest.mark.parametrize(
    ("labels", "figure"),
    [([0, 1, -1, 2], "66.7%"), ([0, 1, 3, 2], "50.0%"), ([1, 2, 3, -1], "0.0%")],
    ids=["a class is left out", "another order", "counted from 1"],
)
def test_labels_that_are_numbered_otherwise_than_the_outputs_are_not_trusted(labels, figure):
    y = torch.tensor(labels)[Y]
    result = spikeproof.audit(perfect(), X[y >= 0], y[y >= 0], **SHORT)
    assert check(result, "classes").in_doubt
    assert f"100.0% in place of {figure}" in check(result, "classes").detail


def test_a_model_that_mistakes_one_class_for_another_is_only_wrong():
    blind = Tricked(perfect(), after=lambda z: z + torch.tensor([0, 0, 0.1, -1]))
    result = spikeproof.audit(blind, X, Y, **SHORT)
    assert result.clean.accuracy == 0.75 and "classes" not in [each.name for each in result.checks]


@pytest.mark.filterwarnings("ignore:Clean accuracy")
def test_a_model_that_wants_the_whole_numbers_is_not_trusted_on_scaled_ones():
    counts = (60 * X).byte().view(-1, 1, 2, 2)
    model = Tricked(perfect(), after=lambda z: z + torch.tensor([5, 0, 0, 0]))
    assert "25.0% right, and 100.0%" in check(spikeproof.audit(model, counts, Y, **SHORT), "scale").detail
    for remedy in ({"std": "1/255"}, {"range": "0,inf"}):
        result = spikeproof.audit(model, counts, Y, **SHORT, **remedy)
        assert result.clean.accuracy == 1 and "scale" not in [each.name for each in result.checks]
