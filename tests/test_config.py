from pathlib import Path

import pytest

from config import Config, ConfigError, read_config

CONFIGS = Path(__file__).resolve().parents[1] / "configs"


def test_the_shipped_configs():
    assert read_config(CONFIGS / "digits.yaml") == Config()
    mixed = Config(precision="bfloat16", channels_last=True)
    assert read_config(CONFIGS / "digits_bf16.yaml") == mixed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_an_exponent(tmp_path, encoding):
    path = tmp_path / "run.yaml"
    path.write_bytes("# größer\r\nlr: 1e-3\r\nweight_decay: 0\r\nepochs: 2\r\n".encode(encoding))
    assert read_config(path) == Config(lr=0.001, weight_decay=0.0, epochs=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "unknown key 'epoch'; did you mean 'epochs'"),
        ("colour: red", "the keys are epochs, batch_size"),
        ("epochs: 2.5", "epochs must be a positive whole number, but is 2.5"),
        ("epochs: true", "epochs must be a positive whole number"),
        ("batch_size: 0", "batch_size must be a positive"),
        ("lr: 0,1", "lr must be a positive number, but is '0,1'"),
        ("lr: .nan", "lr must be a positive number"),
        ("lr:", "lr must be a positive number, but is None"),
        ("precision: half", "precision must be float32 or bfloat16"),
        ("channels_last: 1", "channels_last must be true or false"),
        ("lr: 0.1\nlr: 0.2", "lr is set more than once"),
        ("- 1", "expected lines of `key: value`"),
        ("lr: [", "line 1"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    path = tmp_path / "run.yaml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=message) as error:
        read_config(path)
    assert str(path) in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        read_config(tmp_path / "absent.yaml")
