"""`python -m icdt NAME ...` in a clone, and `icdt NAME ...` when installed."""

import sys
from importlib import import_module

from icdt import cli

SCRIPTS = ("convert", "reproduce", "study", "attention", "bench", "clone", "learn")
COMMANDS = {"train": "train", "evaluate": "evaluate"} | {name: f"scripts.{name}" for name in SCRIPTS}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        is_help = name in ("-h", "--help")
        print(f"usage: icdt {{{','.join(COMMANDS)}}} [--help] ...", file=sys.stdout if is_help else sys.stderr)
        sys.exit(0 if is_help else 2)
    sys.argv[0] = f"icdt {name}"
    cli.run_main(lambda: import_module(f"icdt.{COMMANDS[name]}").main())


if __name__ == "__main__":
    main()
