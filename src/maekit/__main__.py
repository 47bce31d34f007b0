"""The `maekit` command. It imports nothing heavy until it knows the command."""

import argparse
import sys
from importlib.metadata import version

import maekit
from maekit.common.lifetime import outliving_launcher


def main() -> None:
    commands = "\n".join(f"  {name:12} {summary}" for name, (_, summary) in maekit.COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="maekit",
        usage="maekit COMMAND [FLAGS]",
        description=f"From unlabelled images to a published classifier.\n\ncommands:\n{commands}",
        epilog="`maekit COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("maekit"))
    parser.add_argument("command", help=argparse.SUPPRESS)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    if command not in maekit.COMMANDS:
        sys.exit(f"maekit: unknown command {command!r}. The commands are {', '.join(maekit.COMMANDS)}.")
    launch(sys.argv.pop(1))


def launch(command: str) -> None:
    """Run a command as this process's program."""
    with outliving_launcher():
        getattr(maekit, command).main()


if __name__ == "__main__":
    main()
