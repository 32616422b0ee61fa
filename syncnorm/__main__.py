"""The command line: `python -m syncnorm`, or `syncnorm`."""

import argparse
import sys

from ._build import __version__
from ._build.toolchain import BuildError
from ._cli import build, check, info
from ._cluster.launchers import LaunchError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="syncnorm")
    parser.add_argument("--version", action="version", version=f"syncnorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, what is built, and how to mend what is wrong")
    building = commands.add_parser("build", help="compile now what the first use would need")
    kernels = building.add_mutually_exclusive_group()
    kernels.add_argument(
        "--kernels",
        action="store_true",
        help="compile the CUDA kernels even if some exist, for TORCH_CUDA_ARCH_LIST if it is set",
    )
    kernels.add_argument(
        "--for-this-machine",
        action="store_true",
        help="compile no CUDA kernels unless this machine has a GPU",
    )
    checking = commands.add_parser(
        "check", help="under any launcher: verify synchronised training, and time it"
    )
    checking.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    checking.add_argument("--backend", help="default: nccl on GPUs, gloo on the CPU")
    checking.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="how long to wait for another rank (default: %(default)s)",
    )
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "info":
            sys.exit(0 if info.run() else 1)
        elif arguments.command == "build":
            build.run(
                rebuild_kernels=arguments.kernels, for_this_machine=arguments.for_this_machine
            )
        else:
            check.run(arguments.device, arguments.backend, arguments.timeout)
    except (BuildError, LaunchError, check.CheckError) as error:
        sys.exit(f"syncnorm: {error}")


if __name__ == "__main__":
    main()
