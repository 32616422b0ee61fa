"""The documentation's pages, and the Python blocks in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.support.jobs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def python_blocks(pages=PAGES):
    for page in pages:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if fence[1] == "python":
                line = text.count("\n", 0, fence.start()) + 1
                yield Block(page, line, textwrap.dedent(fence[2]))
