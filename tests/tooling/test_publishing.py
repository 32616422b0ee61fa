"""How benchmarks' outputs get into the performance page, its plots and the README."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import model_plot
import plots
import publish
import svg
from page import scripts_in, tables_in, with_run
from runs import PublishError, read_runs

SCALING = """\
building the operators
Run: `benchmarks/scaling.py` on Some GPU, torch 1.2, CUDA 3.4
NCCL version 5.6

| layer | µs | plane |
| --- | --- | --- |
a warning | between the rows
| RMSNorm | 7.0 |  |

Finished in 1 s.
"""
KERNELS = """\
Run: `benchmarks/batch_norm_kernels.py` on Some GPU, torch 1.2, CUDA 3.4
Table: awkward
| shape | floor, µs |
| --- | --- |
| (1, 3) | 1.0 |
Table: resnet
| shape | layout | floor, µs | syncnorm collective | syncnorm peer | nn.SyncBatchNorm |
| --- | --- | --- | --- | --- | --- |
| (2, 4) | contiguous | 2.0 | 4.0 (2.00) | 3.0 (1.50) | 8.0 (4.00) |
| geometric mean |  |  | **2.000** | **1.500** | **4.000** |
| ahead of compiled |  |  | **1 of 1** | **1 of 1** |  |
Finished in 1 s.
"""


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the real pages to publish to, with `tmp_path` as the folder of the scripts."""
    folder = shutil.copytree(publish.PAGE.parent, tmp_path / "docs")
    monkeypatch.setattr(publish, "PAGE", folder / publish.PAGE.name)
    monkeypatch.setattr(publish, "README", Path(shutil.copy(publish.README, folder)))
    monkeypatch.setattr(publish, "SCRIPTS", tmp_path)
    monkeypatch.setattr(publish, "OUTPUTS", tmp_path / "outputs")
    monkeypatch.chdir(tmp_path)
    return folder


def command(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["publish.py", *arguments])
        publish.main()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def published_tables():
    return tables_in(publish.PAGE.read_text())


def write_script(name, output, status=0):
    source = f"import sys; print({output!r}); print('flags', sys.argv[1:]); sys.exit({status})"
    (publish.SCRIPTS / f"{name}.py").write_text(source)


def words_in(plot):
    return {text.text for text in ElementTree.parse(plot).iterfind(".//{*}text")}


def test_a_run_replaces_its_own_region_and_nothing_else():
    page = "a\n<!-- table: scaling -->\n{}<!-- end of table -->\nb\n"
    page += "<!-- table: scaling_more/x -->\n| kept |\n<!-- end of table -->\n"
    (run,) = read_runs(SCALING)
    assert with_run(page.format("Not measured yet.\n"), run) == page.format(
        "| layer | µs | plane |\n| --- | --- | --- |\n| RMSNorm | 7.0 |  |\n\n"
        "`benchmarks/scaling.py` on Some GPU, torch 1.2, CUDA 3.4.\n"
    )


@pytest.mark.parametrize(
    "page",
    [
        "<!-- table: a -->\nprose\n<!-- table: b -->\n<!-- end of table -->\n",
        "<!-- table: a -->\n<!-- end of table -->\n" * 2,
    ],
)
def test_a_page_with_broken_markers_is_refused(page):
    with pytest.raises(PublishError, match="lacks a marker, or two have one name"):
        tables_in(page)


def test_a_log_of_two_scripts_updates_their_tables_the_plot_and_the_readme(docs, tmp_path, capsys):
    before = published_tables()
    (tmp_path / "log").write_text(SCALING + KERNELS)
    command("--from", "log")
    changed = {name for name, table in published_tables().items() if table != before[name]}
    assert changed == {"scaling", "batch_norm_kernels/awkward", "batch_norm_kernels/resnet"}
    words = words_in(docs / "batch-norm.svg")
    assert {"floor", "syncnorm collective", "syncnorm peer", "nn.SyncBatchNorm"} <= words
    assert "(2, 4) contiguous" in words
    assert "| 2.00x as fast as `nn.SyncBatchNorm` | Some GPU |" in publish.README.read_text()
    assert "scaling has lost these columns: base shape" in capsys.readouterr().err


def test_one_table_of_a_script_is_published_alone_and_its_lost_rows_are_named(docs, capsys):
    before = published_tables()
    (docs.parent / "log").write_text(KERNELS.partition("Table: resnet")[0] + "Finished in 1 s.")
    command("--from", "log")
    awkward = [["shape", "floor, µs"], ["(1, 3)", "1.0"]]
    assert published_tables() == before | {"batch_norm_kernels/awkward": awkward}
    assert "awkward has lost these rows: (32, 3, 224, 224), (32, 65" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("Traceback", "no line that starts with"),
        (KERNELS.replace("Finished", "Killed"), "batch_norm_kernels did not finish"),
        (KERNELS.replace("Finished", "Killed") + SCALING, "batch_norm_kernels did not finish"),
        (KERNELS.replace("Table: awkward", "Table: odd"), "but the page has regions"),
        (KERNELS.replace("| (1, 3) | 1.0 |", ""), "awkward has no rows"),
        (KERNELS.partition("Table")[0] + "Finished in 1 s.", r"printed \[\], but the page"),
        (KERNELS.replace("| (1, 3) | 1.0 |", "| (1, 3) |"), "has 2 columns"),
        (KERNELS.replace("Table: resnet", "| a | b |\n| --- | --- |"), "two tables are named"),
        (KERNELS.replace("8.0 (4.00)", "8.0"), "a plotted cell has no multiple"),
        (KERNELS.replace("0 (", "0 "), "no cell with a multiple"),
        (KERNELS.replace(" on Some GPU", ""), "names no GPU"),
        (SCALING.replace("scaling", "unknown"), "but the page has regions"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_output_changes_no_file(docs, tmp_path, output, reason):
    before = contents(docs)
    (tmp_path / "good").write_text(SCALING)
    (tmp_path / "bad").write_text(output)
    with pytest.raises(SystemExit, match=reason):
        command("--from", "good", "bad")
    assert contents(docs) == before


def test_the_named_scripts_run_with_the_flags_that_they_take(docs, capsys):
    write_script("scaling", SCALING)
    write_script("batch_norm_kernels", KERNELS)
    command("--only", "scaling", "batch_norm_kernels", "--no-compile")
    flags = [line for line in capsys.readouterr().out.splitlines() if line.startswith("flags")]
    assert flags == ["flags []", "flags ['--no-compile']"]
    assert published_tables()["scaling"][1] == ["RMSNorm", "7.0", ""]


def test_a_failed_script_changes_no_file_and_loses_no_other_output(docs):
    before = contents(docs)
    write_script("batch_norm_kernels", KERNELS, status=1)
    write_script("scaling", SCALING)
    with pytest.raises(SystemExit, match="batch_norm_kernels failed"):
        command("--only", "batch_norm_kernels", "scaling", "--save-to", "kept")
    assert contents(docs) == before
    command("--from", "kept/scaling.txt")
    assert published_tables()["scaling"][1] == ["RMSNorm", "7.0", ""]


def test_by_default_every_script_with_a_region_runs(docs, capsys):
    scripts = scripts_in(publish.PAGE.read_text())
    for script in scripts:
        write_script(script, f"ran {script}")
    with pytest.raises(SystemExit, match="no line that starts with"):
        command()
    lines = capsys.readouterr().out.splitlines()
    assert [line[4:] for line in lines if line.startswith("ran ")] == scripts
    assert {"resnet50_step", "peer_latency", *publish.COMPILING_SCRIPTS} <= set(scripts)


def test_redrawing_needs_only_the_page_and_gives_the_same_bytes(docs):
    page = publish.PAGE.read_bytes()
    for file in (*plots.PLOTS, model_plot.FILE):
        (docs / file).unlink()
    command("--redraw")
    first = contents(docs)
    command("--redraw")
    assert contents(docs) == first
    assert publish.PAGE.read_bytes() == page
    assert {"RMSNorm", "LayerNorm", "floor", "syncnorm"} <= words_in(docs / "row-norms.svg")


def test_a_plot_shows_forward_plus_backward():
    table = [
        ["shape", "floor, µs", "syncnorm"],
        ["(8, 16)", "1.0 / 2.0", "1.1 (1.10) / 2.6 (1.30)"],
        ["geometric mean", "", "**1.100 / 1.300**"],
    ]
    assert plots.multiples(table) == (["(8, 16)"], {"syncnorm": [1.3]})


@pytest.mark.parametrize("file", plots.PLOTS)
def test_the_committed_plots_show_the_committed_tables(file):
    fingerprint = svg.fingerprint(plots.shown(file, published_tables()))
    is_current = fingerprint in publish.PAGE.with_name(file).read_text()
    assert is_current, "run: python benchmarks/publish.py --redraw"
