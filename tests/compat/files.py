"""Where the releases' files lie, and how they are read."""

import gzip
import io
import json
import pickletools
import zipfile
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
RELEASES = sorted(path.parent.name for path in FOLDER.glob("*/index.json"))


def index(release):
    return json.loads((FOLDER / release / "index.json").read_text())


def listed(section):
    """(release, name) for each entry of that section of each index."""
    return [(release, name) for release in RELEASES for name in index(release)[section]]


def read(release, name):
    """The files are compressed, since torch's archives of small tensors are mostly padding."""
    return gzip.decompress((FOLDER / release / f"{name}.gz").read_bytes())


def load_tensors(release, name):
    return torch.load(io.BytesIO(read(release, name)), weights_only=True)


def unpickled(content):
    return torch.load(io.BytesIO(content), weights_only=False)


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def syncnorm_globals(content):
    """The classes and functions of syncnorm that a file from `torch.save` names."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        operations = list(pickletools.genops(archive.read(name)))
    names = {text.replace(" ", ".") for code, text, _ in operations if code.name == "GLOBAL"}
    assert names, "a newer pickle protocol names its globals in another way"
    return {name for name in names if name.startswith("syncnorm.")}
