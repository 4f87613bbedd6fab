from spikeproof.studies import demo


def test_the_demo_trains_audits_and_writes_one_page(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(demo.SHARED, "train_samples", 600)
    monkeypatch.setitem(demo.SHARED, "width", 0.25)
    monkeypatch.setattr(demo, "SAMPLES", 4)
    audits = cli("demo", "--out", tmp_path, "--json").json["audits"]
    labels = ["Plain", "STOD", "Adversarial training", "Robust recipe"]
    assert [audit["label"] for audit in audits] == labels
    assert all(audit["robust"]["accuracy"] <= audit["literature"]["pgd7"] for audit in audits)
    again = cli("demo", "--out", tmp_path)
    assert "epoch" not in again.err
    assert all(label in again.out and label in (tmp_path / "report.html").read_text() for label in labels)
