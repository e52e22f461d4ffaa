"""Has real coding agents finish a task of several turns against `gruffle serve`, with a scripted model.

Each runs with an empty environment and home, in a network namespace that has only loopback. See docs/agents.md.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clients import CLIENTS
from model import KINDS

HERE = Path(__file__).resolve().parent
TARGET = HERE.parents[1] / "target"
# The namespace of process ids ends whatever a client leaves running.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/agents", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS), help="default: all")
    parser.add_argument(
        "--templates", nargs="+", type=Path, default=[HERE / "template.jinja"], metavar="FILE"
    )
    parser.add_argument("--models", nargs="+", choices=KINDS, default=KINDS, help="default: all")
    parser.add_argument("--gruffle", type=Path, default=TARGET / "release/gruffle", metavar="PROGRAM")
    parser.add_argument("--packages", type=Path, default=TARGET / "agents", metavar="FOLDER")
    parser.add_argument("--install-only", action="store_true", help="install the clients, and run none")
    arguments = parser.parse_args()
    for path in [] if arguments.install_only else [arguments.gruffle, *arguments.templates]:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    return arguments


def passes(gruffle: Path, name: str, program: Path, template: Path, kind: str) -> bool:
    # Agents read their instructions from the folders above, so the task lies outside the project.
    folder = Path(tempfile.mkdtemp(prefix="gruffle-agents-"))
    started = time.monotonic()
    trial: list[str | Path] = [HERE / "trial.py", gruffle.resolve(), name, program, template, kind, folder]
    done = subprocess.run(
        [*UNSHARE, sys.executable, "-B", *trial], capture_output=True, text=True, check=False
    )
    verdict = "FAIL" if done.returncode else "pass"
    seconds = time.monotonic() - started
    print(
        f"{verdict} {name}, {template.stem}, {kind}, {seconds:.0f} s: {done.stdout}{done.stderr}",
        end="",
        flush=True,
    )
    if done.returncode:
        for log in sorted(folder.glob("*.log")):
            print(f"--- {log}", *log.read_text().splitlines()[-20:], sep="\n", flush=True)
    else:
        shutil.rmtree(folder)
    return not done.returncode


def main() -> int:
    arguments = parse_arguments()
    programs = {name: CLIENTS[name].install(arguments.packages.resolve()) for name in arguments.clients}
    if arguments.install_only:
        return 0
    trials = itertools.product(programs.items(), arguments.templates, arguments.models)
    results = [
        passes(arguments.gruffle, name, program, template, kind) for (name, program), template, kind in trials
    ]
    print(f"{sum(results)} of {len(results)} passed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
