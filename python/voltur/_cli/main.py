"""The `voltur` command."""

import argparse
import sys
from collections.abc import Sequence

import voltur
from voltur._cli import bench, check, demo, doctor, launcher, run
from voltur._runtime import dispatch

_LAUNCHERS = {"colabfold": launcher.run_colabfold, "alphafold3": launcher.run_alphafold3}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="voltur", description=voltur.__doc__)
    parser.add_argument("--version", action="version", version=f"voltur {voltur.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument(
            "-i",
            "--implementation",
            action="append",
            default=[],
            choices=list(dispatch.LIBRARIES),
            help="a library to run instead of the GPU's own; may be repeated",
        )
        return sub

    commands.add_parser("run", help=run.SUMMARY)
    commands.add_parser("doctor", help="Show what each op will run on, and cure what is wrong.")
    command("check", "Run every op on this GPU, and compare with float64.")

    sub = command("demo", "Run a transformer and an Evoformer block with and without the kernels.")
    sub.add_argument("--residues", type=int, help="default: 384, or 37 on a host build")
    sub.add_argument("--rows", type=int, help="MSA rows; default: 512, or 20 on a host build")

    sub = command("bench", "Time the kernels beside XLA and the installed peers.")
    sub.add_argument(
        "words", nargs="*", help="run only the workloads whose names hold one of these"
    )
    sub.add_argument("--list", action="store_true", help="print the workloads' names")
    sub.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the figures to FILE; with no FILE, print them in place of the table",
    )

    commands.add_parser(
        "colabfold", help="Run colabfold_batch, with its arguments, on the kernels."
    )
    commands.add_parser(
        "alphafold3", help="Run run_alphafold.py, with its arguments, on the kernels."
    )
    return parser


def _run(args: argparse.Namespace) -> int:
    if args.command == "doctor":
        return doctor.main()
    default = dispatch.requested(None)
    names = args.implementation or ([default] if default in dispatch.LIBRARIES else [])
    if args.command == "check":
        return check.main(names)
    if args.command == "demo":
        return demo.main(names, args.residues, args.rows)
    if args.list:
        print("\n".join(bench.select(args.words)))
        return 0
    return bench.main(args.words, names, args.json)


def _launch(client: str, arguments: Sequence[str]) -> int:
    try:
        return _LAUNCHERS[client](arguments)
    except (voltur.Unsupported, ImportError) as error:
        print(f"voltur {client}: {error}", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in _LAUNCHERS:  # argparse would keep some options, such as --help
        return _launch(argv[0], argv[1:])
    if argv and argv[0] == "run":
        run.main(argv[1:])
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except (voltur.Unsupported, ValueError, OSError) as error:
        print(f"voltur {args.command}: {error}", file=sys.stderr)
        return 1
