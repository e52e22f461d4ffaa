#!/usr/bin/env python3
"""Times gruffle and a llama.cpp build in turn on the same files.

    tools/compare.py run --llama-cpp llama.cpp/build/bin -o formats.json llama3-8b:q4_k_m my-model.gguf
    tools/compare.py draw formats.json

`run` keeps every sample in the JSON file. Both commands write a Markdown table and an SVG chart beside it.
"""

import argparse
import contextlib
import datetime
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from compare_report import CUBLAS, GRUFFLE, STOCK, Results, Test, chart, table

Samples = dict[Test, list[float]]

# llama.cpp asks this function whether to use its own quantized matmul, and else takes cuBLAS. Preloading
# it does what building with GGML_CUDA_FORCE_CUBLAS does. The mark shows that the build did ask.
CUBLAS_MARK = "cuBLAS was forced"
CUBLAS_SOURCE = f"""
#include <cstdio>
enum ggml_type {{}};
static bool decline() {{
  [[maybe_unused]] static int once = std::fputs("{CUBLAS_MARK}\\n", stderr);
  return false;
}}
bool ggml_cuda_should_use_mmq(ggml_type, int, long) {{ return decline(); }}
bool ggml_cuda_should_use_mmq(ggml_type, int, long, long) {{ return decline(); }}
"""


class Refusal(Exception):
    """A program exited with an error."""


def execute(*words: object, env: dict[str, str] | None = None, stdin: str = "") -> tuple[str, str]:
    """Returns a program's stdout and stderr, or raises the end of its complaint."""
    argv = [str(word) for word in words]
    env = os.environ | (env or {})
    done = subprocess.run(argv, env=env, input=stdin, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise Refusal(f"`{' '.join(argv)}` exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout, done.stderr


def commas(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers) - {0}))) or "0"


def groups(tests: Iterable[Test]) -> list[list[Test]]:
    """The tests that one call of a benchmark program covers, and no others."""

    def call(test: Test) -> tuple[int, int]:
        return test.depth, test.generated if test.sequences > 1 else 0

    return [list(group) for _, group in itertools.groupby(sorted(tests, key=call), call)]


def size_flags(group: Sequence[Test]) -> list[object]:
    prompts, generated = commas(test.prompt for test in group), commas(test.generated for test in group)
    return ["-p", prompts, "-n", generated, "-d", group[0].depth]


def best_samples(rows: Iterable[dict[str, Any]]) -> Samples:
    """Where a test was run with several settings, the fastest counts."""
    ranked = sorted(rows, key=lambda row: median(row["samples_ts"]))
    return {
        Test(row["n_prompt"], row["n_gen"], row.get("n_parallel", 1), row["n_depth"]): row["samples_ts"]
        for row in ranked
    }


class Comparison:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.on_gpu = args.device != "cpu"
        self.threads = ["-t", args.threads] if args.threads else []
        self.results = Results(
            date=datetime.date.today().isoformat(),
            gruffle=execute(args.gruffle, "--version")[0].strip(),
            llama_cpp=args.build_name,
        )
        self.preload = scratch / "cublas.so"
        if self.on_gpu:
            compiler = os.environ.get("CXX", "c++")
            execute(compiler, "-x", "c++", "-shared", "-fPIC", "-o", self.preload, "-", stdin=CUBLAS_SOURCE)

    def add(self, model: str) -> None:
        label = Path(model).stem if Path(model).is_file() else model
        with self.file(model) as path:
            for group in groups(self.args.tests):
                print(label, *group, file=sys.stderr)
                self.results.add(label, GRUFFLE, self.gruffle(path, group))
                try:
                    self.add_peer(label, path, group)
                except Refusal as refusal:
                    # An older build lacks the newer architectures.
                    if "failed to load model" not in str(refusal):
                        raise
                    print(f"  llama.cpp is left out: {refusal}", file=sys.stderr)

    def add_peer(self, label: str, path: Path, group: Sequence[Test]) -> None:
        peer = self.llama_batched_bench if group[0].sequences > 1 else self.llama_bench
        self.results.add(label, STOCK, peer(path, group))
        if self.on_gpu and (prompts := [test for test in group if test.prompt]):
            self.results.add(label, CUBLAS, self.llama_bench(path, prompts, cublas=True))

    @contextlib.contextmanager
    def file(self, model: str) -> Iterator[Path]:
        if Path(model).is_file():
            yield Path(model)
        else:
            path = self.scratch / "model.gguf"
            execute(self.args.gruffle, "synthetic", model, path)
            yield path
            path.unlink()

    def gruffle(self, path: Path, group: Sequence[Test]) -> Samples:
        flags = ["-npl", commas(test.sequences for test in group), "--device", self.args.device]
        flags += ["-r", self.args.repetitions, "-o", "json", *size_flags(group), *self.threads]
        return best_samples(json.loads(execute(self.args.gruffle, "bench", "-m", path, *flags)[0]))

    def llama(self, program: str, path: Path, flags: list[object], cublas: bool = False) -> tuple[str, str]:
        device = ["-dev", self.args.device.replace("cuda:", "CUDA") if self.on_gpu else "none"]
        common = ["-m", path, "-ngl", 999 if self.on_gpu else 0, "-fa", 1, "-b", max(self.args.ubatch)]
        env = {"LD_PRELOAD": str(self.preload)} if cublas else {}
        return execute(self.args.llama_cpp / program, *common, *device, *self.threads, *flags, env=env)

    def llama_bench(self, path: Path, group: Sequence[Test], cublas: bool = False) -> Samples:
        # Batch sizes differ only where there is a prompt that fills the smallest.
        ubatch = self.args.ubatch
        sizes = ubatch if any(test.prompt > min(ubatch) for test in group) else [max(ubatch)]
        flags = ["-ub", commas(sizes), "-r", self.args.repetitions, "-o", "json", *size_flags(group)]
        output, log = self.llama("llama-bench", path, flags, cublas)
        if cublas and CUBLAS_MARK not in log:
            print("  no cuBLAS figure: the file is not quantized, or the build is static", file=sys.stderr)
            return {}
        rows = json.loads(output)
        self.results.hardware = rows[0]["gpu_info" if self.on_gpu else "cpu_info"]
        self.results.llama_cpp = self.results.llama_cpp or "build {build_number} ({build_commit})".format(
            **rows[0]
        )
        return best_samples(rows)

    def llama_batched_bench(self, path: Path, group: Sequence[Test]) -> Samples:
        """The program has no repetitions, so each count is listed again and again. The first run warms up."""
        depth, generated = group[0].depth, group[0].generated
        counts = [test.sequences for test in group for _ in range(1 + self.args.repetitions)]
        # It may exit before it has printed its last line, so one more run follows those that count.
        flags: list[object] = ["-npp", depth, "-ntg", generated, "-npl", ",".join(map(str, [*counts, 1]))]
        flags += ["-c", max(counts) * (depth + generated), "-ub", max(self.args.ubatch)]
        output, log = self.llama("llama-batched-bench", path, [*flags, "--output-format", "jsonl"])
        rows = [json.loads(line) for line in re.findall(r'\{"n_kv_max".*\}', output + log)]
        if len(rows) < len(counts):
            sys.exit(f"error: llama-batched-bench made {len(rows)} of {len(counts)} runs:\n{log[-2000:]}")
        return {test: [row["speed_tg"] for row in rows if row["pl"] == test.sequences][1:] for test in group}


def draw(results: Results, path: Path) -> None:
    path.with_suffix(".md").write_text(table(results), encoding="utf-8")
    path.with_suffix(".svg").write_text(chart(results), encoding="utf-8")


def run(args: argparse.Namespace) -> Results:
    for path in (args.output.with_suffix(suffix) for suffix in (".json", ".md", ".svg")):
        if path.exists() and not args.overwrite:
            sys.exit(f"error: {path} exists: add --overwrite to replace it")
    for model in args.models:
        if not (Path(model).is_file() or re.fullmatch(r"[\w.-]+:\w+", model)):
            sys.exit(f"error: {model} is neither a file nor a SHAPE:TYPE such as llama3-8b:q4_k_m")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args, Path(scratch))
        for model in args.models:
            comparison.add(model)
            # After each model, so that an interrupted comparison keeps what it has.
            args.output.with_suffix(".json").write_text(comparison.results.to_json(), encoding="utf-8")
            draw(comparison.results, args.output)
    return comparison.results


def parse_tests(text: str) -> list[Test]:
    try:
        return [Test.parse(name) for name in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def sizes(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("run", help="measure, then draw").add_argument
    add("models", nargs="+", metavar="MODEL", help="a GGUF file, or SHAPE:TYPE for one to be made in TMPDIR")
    add("--llama-cpp", type=Path, required=True, metavar="DIR", help="the folder that holds llama-bench")
    add("-o", "--output", type=Path, required=True, metavar="FILE.json", help="where the results go")
    add("--gruffle", default=Path(__file__).parent.parent / "target/release/gruffle", metavar="PROGRAM")
    add("--build-name", default="", metavar="TEXT", help="names llama.cpp's build (default: as it says)")
    add(
        "--tests",
        type=parse_tests,
        default="pp512,pp4096,tg128",
        help="default: %(default)s; tg128@8192 sets a depth, and tg128x8@512 the sequences too",
    )
    add("--device", default="cuda:0", metavar="cpu|cuda:N", help="default: %(default)s")
    add("--ubatch", type=sizes, default="2048,4096", help="llama.cpp's; its best counts (%(default)s)")
    add("-t", "--threads", type=int, metavar="N", help="for both engines")
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace earlier results")
    commands.add_parser("draw", help="draw saved results again").add_argument("results", type=Path)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    try:
        if args.command == "run":
            results = run(args)
        else:
            results = Results.from_json(args.results.read_bytes())
            draw(results, args.results)
    except (OSError, ValueError, Refusal) as error:
        sys.exit(f"error: {error}")
    print(table(results), end="")


if __name__ == "__main__":
    main()
