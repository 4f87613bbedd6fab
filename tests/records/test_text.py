import pytest

from spikeproof.errors import InputError
from spikeproof.records.text import parse_assignments, read_toml

PAST_A_LIMIT = {
    "a long key": ("a" + ".a" * 20_000 + " = 1", "32 deep"),
    "a long key with quotes": ("[a" + ' . "b.\\"" . \'c\'' * 9_000 + "]", "32 deep"),
    "lists": ("a = " + "[" * 5_000 + "]" * 5_000, "32 deep"),
    "tables": ("a = " + "{a.a.a = " * 100 + "1" + "}" * 100, "32 deep"),
    "decimal digits": ("a = " + "9" * 5_000, "64 bits"),
    "hexadecimal digits": ("a = [0x" + "f" * 5_000 + "]", "64 bits"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_toml_past_a_limit_is_refused(name, tmp_path):
    text, cause = PAST_A_LIMIT[name]
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_toml(tmp_path / "a.toml")
    if text.startswith("a = "):
        with pytest.raises(InputError, match=cause):
            parse_assignments([text])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_toml_however_it_was_saved(encoding, tmp_path):
    text = f'data = "Größen"\r\nneuron.tau = 2\r\neps = {[0.5] * 700}\r\n'
    (tmp_path / "a.toml").write_bytes(text.encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"data": "Größen", "neuron": {"tau": 2}, "eps": [0.5] * 700}
