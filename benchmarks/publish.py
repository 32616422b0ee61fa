"""Rerun the benchmarks, and update the performance page, the plots and the README's figures."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import model_plot
import plots
from headlines import with_headlines
from page import losses, scripts_in, tables_in, with_run
from runs import PublishError, read_runs

SCRIPTS = Path(__file__).resolve().parent
PAGE = SCRIPTS.parent / "docs" / "performance.md"
README = SCRIPTS.parent / "README.md"
OUTPUTS = SCRIPTS.parent / "build" / "benchmarks"
COMPILING_SCRIPTS = ("batch_norm_kernels", "group_norm_kernels", "model_steps", "row_norm_kernels")


def run_script(script: str, flags: list[str], output: Path) -> bool:
    """Shows the output and saves it as it comes, so that a run that is cut short leaves it too."""
    command = [sys.executable, "-u", str(SCRIPTS / f"{script}.py"), *flags]
    variables = os.environ | {"PYTHONIOENCODING": "utf-8"}
    with (
        output.open("w", encoding="utf-8", buffering=1) as saved,
        subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", env=variables) as child,
    ):
        assert child.stdout is not None
        for line in child.stdout:
            saved.write(line)
            print(line, end="", flush=True)
    return child.returncode == 0


def run_scripts(scripts: list[str], no_compile: bool, folder: Path) -> list[Path]:
    """The others still run after one fails, since their outputs can be published later."""
    folder.mkdir(parents=True, exist_ok=True)
    outputs = {script: folder / f"{script}.txt" for script in scripts}
    failed = []
    for script, output in outputs.items():
        flags = ["--no-compile"] if no_compile and script in COMPILING_SCRIPTS else []
        if not run_script(script, flags, output):
            failed.append(script)
    if failed:
        raise PublishError(f"{', '.join(failed)} failed; the outputs are in {folder}, for --from")
    return list(outputs.values())


def publish(outputs: list[Path]) -> None:
    """Writes nothing until every file is ready."""
    before = page = PAGE.read_text(encoding="utf-8")
    for output in outputs:
        for run in read_runs(output.read_text(encoding="utf-8")):
            page = with_run(page, run)
    files = {PAGE.with_name(file): plots.draw(file, tables_in(page)) for file in plots.PLOTS}
    files[PAGE.with_name(model_plot.FILE)] = model_plot.draw(page)
    files[README] = with_headlines(README.read_text(encoding="utf-8"), page)
    for path, text in (files | {PAGE: page}).items():
        path.write_text(text, encoding="utf-8")
    for loss in losses(before, page):
        print(loss, file=sys.stderr)


def parse_arguments(known_scripts: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--only", nargs="+", choices=known_scripts, default=known_scripts, help="run these alone"
    )
    source.add_argument(
        "--from", nargs="+", type=Path, dest="saved", metavar="FILE", help="publish saved outputs"
    )
    source.add_argument(
        "--redraw",
        action="store_const",
        const=[],
        dest="saved",
        help="only remake the plots and the README's figures from the page",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    parser.add_argument(
        "--save-to", type=Path, default=OUTPUTS, metavar="FOLDER", help="default: %(default)s"
    )
    return parser.parse_args()


def main() -> None:
    try:
        arguments = parse_arguments(scripts_in(PAGE.read_text(encoding="utf-8")))
        outputs = arguments.saved
        if outputs is None:
            outputs = run_scripts(arguments.only, arguments.no_compile, arguments.save_to)
        publish(outputs)
    except (PublishError, FileNotFoundError) as error:
        sys.exit(f"The page is as it was: {error}")


if __name__ == "__main__":
    main()
