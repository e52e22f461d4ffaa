"""One client's task against one model. `__main__.py` runs this inside a network namespace of its own."""

import fcntl
import itertools
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import families
import model
from clients import ANSWER, CLIENTS, FILE, NEW, OLD, Client

PATIENCE_SECONDS = 120
PAGE_TOKENS = 64
POSTED = re.compile(r"^POST (\S+) (\S+) in [^:]*(?:: prompt (\d+) tokens, (\d+) cached)?", re.MULTILINE)
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Failure(Exception):
    """The client did not get through its task as it should."""


@dataclass
class Prompt:
    tokens: int
    cached: int


def start_loopback() -> None:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise Failure("the client would have a network beside loopback")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def run(gruffle: str, client: Client, program: str, folder: Path) -> tuple[str, str]:
    """Returns the client's output and the server's log, which are also left in the folder."""
    home, work = folder / "home", folder / "work"
    for path, text in {
        work / FILE: f"{OLD}\n",
        **{home / name: text for name, text in client.home_files.items()},
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    home.mkdir(exist_ok=True)
    node = Path(shutil.which("node") or "/bin/node").parent
    bare = {"HOME": str(home), "PATH": f"{node}:{os.defpath}"}

    command = [gruffle, "serve", "-m", str(folder / "model.gguf")]
    server = subprocess.Popen(command, env=bare, stderr=subprocess.PIPE, text=True)
    assert server.stderr
    log = ""
    while "listening on" not in log:
        if not (line := server.stderr.readline()):
            raise Failure(f"the server did not start: {log}")
        log += line
    try:
        with (folder / "client.log").open("w") as output:
            subprocess.run(
                [program, *client.arguments],
                cwd=work,
                env=bare | client.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=PATIENCE_SECONDS,
                check=True,
            )
    except subprocess.SubprocessError as error:
        raise Failure(str(error)) from error
    finally:
        server.terminate()
        log += server.stderr.read()
        (folder / "server.log").write_text(log)
    return (folder / "client.log").read_text(), log


def prompts_in(log: str) -> list[Prompt]:
    prompts = []
    for route, status, tokens, cached in POSTED.findall(log):
        if status != "200":
            raise Failure(f"a request to {route} got {status}")
        if tokens:
            prompts.append(Prompt(int(tokens), int(cached)))
    return prompts


def check_cache(prompts: list[Prompt], client: Client) -> str:
    """Returns a summary. All of the last turn's prompt must come from the cache, but for two pages."""
    again = [last.tokens - prompt.cached for last, prompt in itertools.pairwise(prompts)]
    summary = f"prompts of {[prompt.tokens for prompt in prompts]} tokens, computed again {again}"
    if max(again) > 2 * PAGE_TOKENS + client.moved_tokens:
        raise Failure(f"too little came from the cache: {summary}")
    return summary


def trial(gruffle: str, name: str, program: str, template_path: str, kind: str, folder: Path) -> str:
    start_loopback()
    client, template = CLIENTS[name], Path(template_path).read_text()
    if not (family := families.of_template(template)):
        raise Failure("the template is not in the format of Qwen 3.5, gpt-oss, Gemma 4 or Mistral Small")
    steps = client.steps(str(folder / "work" / FILE))
    turns = [model.Turn(cue, family.say("I know what to do.", act)) for cue, act in steps]
    model.write(folder / "model.gguf", turns, family.markers, template, kind)

    output, log = run(gruffle, client, program, folder)
    prompts = prompts_in(log)
    if (text := (folder / "work" / FILE).read_text()) != f"{NEW}\n":
        raise Failure(f"the file holds {text!r}")
    if ANSWER not in output:
        raise Failure("the client did not show the model's last answer")
    # The model repeats a step whose result the client has lost, so there may be more turns.
    if len(prompts) < len(steps):
        raise Failure(f"the server logged {len(prompts)} turns of {len(steps)}")
    return check_cache(prompts, client)


if __name__ == "__main__":
    gruffle, name, program, template_path, kind, folder = sys.argv[1:]
    try:
        print(trial(gruffle, name, program, template_path, kind, Path(folder)))
    except Failure as failure:
        sys.exit(str(failure))
