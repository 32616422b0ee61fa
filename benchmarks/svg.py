"""Saving a plot as an SVG file that can be committed, and checked against the tables."""

import hashlib
import io
import json
import re
from collections.abc import Callable
from typing import TypeVar

import matplotlib
from matplotlib.figure import Figure

Data = TypeVar("Data")

# Text as text keeps the files small, and a fixed salt keeps a redrawn one the same.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "syncnorm", "font.size": 9}


def fingerprint(data: object) -> str:
    """Kept in the file, so that a test can tell a stale plot under any version of matplotlib."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def render(new_figure: Callable[[Data], Figure], data: Data) -> str:
    """The background is opaque, so that the text can be read on a dark page too."""
    file = io.StringIO()
    metadata = {"Date": None, "Creator": None, "Identifier": fingerprint(data)}
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        new_figure(data).savefig(file, format="svg", facecolor="white", metadata=metadata)
    return re.sub(r" +\n", "\n", file.getvalue())
