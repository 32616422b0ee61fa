from pathlib import Path

import pytest

from tests.support.jobs import ROOT
from training.config import Config, ConfigError, read_config

CONFIGS = ROOT / "configs"


def test_the_shipped_configs():
    on = {"fuse": True, "cuda_graphs": True, "decay_norms_and_biases": False}
    assert read_config(CONFIGS / "digits.yaml") == Config(**on)
    mixed = Config(precision="bfloat16", channels_last=True, **on)
    assert read_config(CONFIGS / "digits_bf16.yaml") == mixed
    for name, weights in [("image_folder", None), ("fine_tune", "resnet18.a1_in1k")]:
        config = read_config(CONFIGS / f"{name}.yaml")
        assert vars(config).items() >= on.items()
        assert config.pretrained_name == weights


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
        ("model: resnet50", "model must be .* torchvision/NAME or timm/NAME, but is 'resnet50'"),
        ("seed: 1\nlr:\xa00.1\nepochs: 2", "line 2 has a tab or a no-break space"),
        ("lr:\t0.1", "line 1 has a tab"),
        ("norm: sync", "norm must be syncnorm or torch or local"),
        ("exchange: nccl", "exchange must be auto or collective or peer or local"),
        ("cuda_graphs: auto", "cuda_graphs must be true or false"),
        ("start_from: [a]", "start_from must be the path of a folder"),
        ("group_size: 0", "group_size must be all, node or a positive whole number"),
        ("held_out: 20", "held_out must be a number between 0 and 1"),
        ("epochs: 1:30", "epochs must be a positive whole number, but is '1:30'"),
        ("epochs: 2024-13-45", "epochs must be a positive whole number"),
        (f"seed: {2**64}", "seed must be a non-negative whole number"),
        ("device: gpu", "device must be auto or cpu or cuda"),
        ("timeout: 0", "timeout must be a positive number of seconds"),
        ("timeout: 1e18", "timeout must be a positive number of seconds, below 1e9"),
        ("data: [a, b]", "data must be the path of a folder"),
        ("output: ''", "output must be the path of a folder"),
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


def test_the_image_folder_example():
    config = read_config(CONFIGS / "image_folder.yaml")
    assert (config.model, config.data) == ("torchvision/resnet50", Path("data/train"))
    assert (config.group_size, config.weight_decay) == ("node", 1e-4)


def test_values_that_yaml_would_change(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("epochs: 010\noutput: 1.10\ndata: 2024-01-31\nvalidation_data: ~/val\n")
    assert read_config(path) == Config(
        epochs=10, output=Path("1.10"), data=Path("2024-01-31"), validation_data=Path.home() / "val"
    )


def test_a_file_in_a_legacy_encoding_is_told_how_to_save_it(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes("data: größer".encode("cp1252"))
    with pytest.raises(ConfigError, match="save the file as UTF-8"):
        read_config(path)


def test_overrides_take_the_place_of_the_files_values():
    overrides = ["lr=1e-3", "compile=true", "group_size=2", "output=", "data=a=b: #1"]
    config = read_config(CONFIGS / "image_folder.yaml", overrides)
    assert (config.lr, config.compile, config.group_size) == (0.001, True, 2)
    assert (config.output, config.data, config.epochs) == (None, Path("a=b: #1"), 90)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("epoch=3", "command line: unknown key 'epoch'; did you mean 'epochs'"),
        ("lr=fast", "command line: lr must be a positive number, but is 'fast'"),
        ("lr 0.1", "command line: expected key=value, but got 'lr'"),
        ("lr=1 lr=2", "command line: lr is set more than once"),
        ("model=timm/resnet18", "model timm/resnet18 needs an image folder: set data"),
        ("validation_data=val", "validation_data is set, but data"),
        ("model=transformer data=photos", "model transformer is made for the digits"),
    ],
)
def test_a_bad_override_is_explained(overrides, message):
    with pytest.raises(ConfigError, match=message):
        read_config(CONFIGS / "digits.yaml", overrides.split())
