#!/usr/bin/env python3
"""Times `gruffle.torch.Linear` in Q4_K beside PyTorch's `linear` in f16, for a matrix of 14336 x 4096.

Each side goes through so many copies of its weights that none stays in the L2 cache. A time is the median of a
CUDA graph's replays, so it leaves out Python. It needs PyTorch, a GPU and gruffle's Python package.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import torch
from gruffle.torch import Linear, Matmul

ROWS, COLUMNS, COPIES = 14336, 4096, 6
ROUNDS = 100


def capture(layers: Sequence[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor) -> Callable[[], float]:
    """Returns a function that runs all layers once, and gives the microseconds for each."""
    layers[0](x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x)

    def replay() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end)) / len(layers)

    return replay


def main() -> None:
    weight = torch.randn(ROWS, COLUMNS, device="cuda") / COLUMNS**0.5
    theirs = [partial(torch.nn.functional.linear, weight=weight.half()) for _ in range(COPIES)]
    with ThreadPoolExecutor() as pool:
        ours = list(pool.map(lambda _: Linear(Matmul.quantize(weight, "Q4_K")), range(COPIES)))
    print("| Tokens | PyTorch, f16 | gruffle, f16 | gruffle, f32 |\n|--:|--:|--:|--:|", flush=True)
    for tokens in [1, 16, 512, 4096]:
        x = torch.randn(tokens, COLUMNS, device="cuda")
        half = x.half()
        sides = [capture(theirs, half), capture(ours, half), capture(ours, x)]
        # The sides take turns, since a busy card lowers its clock, which would favour the side that ran first.
        rounds = [[side() for side in sides] for _ in range(ROUNDS)]
        print(f"| {tokens} |", " | ".join(f"{median(it):.1f} µs" for it in zip(*rounds, strict=True)), "|")


if __name__ == "__main__":
    main()
