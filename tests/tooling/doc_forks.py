"""Imports the modules that its arguments name, and forks for each example whose path it reads.

It answers with the exit status. The example's output goes to a .log file beside it.
"""

import gc
import importlib
import os
import signal
import sys
from pathlib import Path

from tests.support.jobs import TIMEOUT_SECONDS
from tests.tooling import doc_example


def main():
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # or each child spends most of its time in collecting, as it exits
    for line in sys.stdin:
        file = Path(line.rstrip("\n"))
        if os.fork() == 0:
            signal.alarm(TIMEOUT_SECONDS)
            with open(os.devnull) as nothing, file.with_suffix(".log").open("w") as log:
                for number, stream in enumerate([nothing, log, log]):
                    os.dup2(stream.fileno(), number)
            # Unlike multiprocessing's children, it exits as a program does, so a crash there shows.
            return doc_example.run(file)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    main()
