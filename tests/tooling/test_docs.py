"""The docs' links, and their Python blocks, which run with the names of doc_example.py."""

import contextlib
import functools
import re
import subprocess
import sys

import pytest
import torch

import train
from tests.support import jobs
from tests.support.pages import FENCE, PAGES, python_blocks
from tests.training.runs import write_images
from training.config import read_config

# An example that doesn't name one of these must work without its having been imported.
SLOW_IMPORTS = {"torchvision": "torchvision", "transformers": "transformers.trainer"}


@pytest.fixture(scope="module")
def run_example():
    """Each example gets a new process, forked from one that has made its slow imports."""

    @functools.cache
    def parent_with(*libraries):
        command = [sys.executable, "-m", "tests.tooling.doc_forks", *libraries]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(
            subprocess.Popen(command, env=jobs.environment("cpu", {}), **pipes)
        )

    def run(code, folder):
        (folder / "example.py").write_text(code)
        parent = parent_with(*(each for word, each in SLOW_IMPORTS.items() if word in code))
        print(folder / "example.py", file=parent.stdin, flush=True)
        return int(parent.stdout.readline()), (folder / "example.log").read_text()

    with contextlib.ExitStack() as stack:
        yield run


def train_resnet50(request, folder):
    """The training page's run, cut down to one step."""
    request.getfixturevalue("alone")
    photos = write_images(folder / "photos", per_class=2)
    settings = "held_out=0.5 image_size=32 workers=0 epochs=1 batch_size=3 precision=float32"
    overrides = [f"data={photos}", f"output={folder}/runs/resnet50", *settings.split()]
    config = read_config(jobs.ROOT / "configs/image_folder.yaml", overrides)
    train.run(config, torch.device("cpu"))


@pytest.mark.parametrize("block", list(python_blocks()), ids=str)
def test_the_example_runs(block, run_example, tmp_path, request):
    if "runs/resnet50/" in block.code:
        train_resnet50(request, tmp_path)
    status, output = run_example(block.code, tmp_path)
    assert status == 0, f"{output}\nA name that {block} assumes belongs in doc_example.PRELUDE."


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("syncnorm.convert(model, no_such_option=True)", "no_such_option"),
        ("import atexit, os; atexit.register(os._exit, 1); print('ran', flush=True)", "ran"),
    ],
)
def test_a_wrong_example_fails(code, said, run_example, tmp_path):
    status, output = run_example(code, tmp_path)
    assert status != 0
    assert said in output


def test_an_example_leaves_nothing_for_the_next(run_example, tmp_path):
    for _ in range(2):
        code = "assert not hasattr(torch, 'left'); torch.left = True"
        assert run_example(code, tmp_path)[0] == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_goes_unnoticed(page):
    text = page.read_text()
    assert {language for language, _ in FENCE.findall(text)} <= {"python", "sh", "yaml", ""}
    assert "```" not in FENCE.sub("", text)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []
