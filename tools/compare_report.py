"""The results of compare.py: as JSON, as a Markdown table and as an SVG chart."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from html import escape
from statistics import median
from typing import NamedTuple

FORMAT_VERSION = 1
GRUFFLE, STOCK, CUBLAS = "gruffle", "llama.cpp", "llama.cpp, cuBLAS"
COLOURS = {GRUFFLE: "#d9480f", STOCK: "#5c7a99", CUBLAS: "#a5b8cc"}


class Test(NamedTuple):
    """A prompt or a generation, after `depth` tokens of context."""

    prompt: int
    generated: int
    sequences: int
    depth: int

    @classmethod
    def parse(cls, name: str) -> "Test":
        size = r"([1-9]\d*)"
        if not (match := re.fullmatch(rf"(?:pp{size}|tg{size}(?:x{size}(?=@))?)(?:@{size})?", name)):
            raise ValueError(f"{name!r} is not like pp512, tg128, tg128@8192 or tg128x8@512")
        prompt, generated, sequences, depth = (int(number or 0) for number in match.groups())
        return cls(prompt, generated, sequences or 1, depth)

    def __str__(self) -> str:
        name = f"pp{self.prompt}" if self.prompt else f"tg{self.generated}"
        return (
            name
            + (f"x{self.sequences}" if self.sequences > 1 else "")
            + (f"@{self.depth}" * (self.depth > 0))
        )

    def describe(self) -> str:
        work = f"Prompt of {self.prompt:,} tokens" if self.prompt else f"Generating {self.generated:,} tokens"
        work += f" \N{MULTIPLICATION SIGN} {self.sequences}" if self.sequences > 1 else ""
        return work + (f" after {self.depth:,}" if self.depth else "")


@dataclass
class Results:
    date: str
    gruffle: str
    llama_cpp: str
    hardware: str = ""
    # Tokens a second in each repetition, by test, model and engine.
    samples: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)

    def add(self, model: str, engine: str, samples: dict[Test, list[float]]) -> None:
        for test, speeds in samples.items():
            self.samples.setdefault(str(test), {}).setdefault(model, {})[engine] = speeds

    def medians(self) -> Iterator[tuple[Test, dict[str, dict[str, float]]]]:
        """Prompts first, from the shortest."""
        for test in sorted(map(Test.parse, self.samples), key=lambda test: (not test.prompt, test)):
            models = self.samples[str(test)].items()
            yield test, {model: {name: median(runs[name]) for name in runs} for model, runs in models}

    def engines(self) -> list[str]:
        found = {engine for models in self.samples.values() for runs in models.values() for engine in runs}
        return [engine for engine in COLOURS if engine in found]

    def caption(self) -> str:
        return f"{self.hardware}; {self.gruffle}; llama.cpp {self.llama_cpp}; {self.date}"

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> "Results":
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("version", None) != FORMAT_VERSION:
            raise ValueError(f"the file does not hold results of compare.py in version {FORMAT_VERSION}")
        return cls(**fields)


def figure(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def table(results: Results) -> str:
    engines = results.engines()
    peers = engines[1:]
    rows = [
        ["Test", "Model", *engines, *(f"gruffle / {peer}" for peer in peers)],
        ["---", "---", *["--:"] * (len(engines) + len(peers))],
    ]
    for test, models in results.medians():
        for model, speeds in models.items():
            figures = [figure(speeds[engine]) if engine in speeds else "" for engine in engines]
            ratios = [f"{speeds[GRUFFLE] / speeds[peer]:.2f}" if peer in speeds else "" for peer in peers]
            rows.append([str(test), model.replace("|", r"\|"), *figures, *ratios])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{lines}\nMedian tokens/s. {results.caption()}.\n"


MARGIN, PANEL_WIDTH, PANELS_ACROSS, BAR, GAP, CHARACTER_WIDTH = 16, 250, 3, 12, 8, 7
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 } .paper { fill: #fff }
.title { font-weight: 600 } .figure { font-size: 10px } .caption { font-size: 11px; opacity: .7 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .paper { fill: #0d1117 } }
"""


def text(x: float, y: float, content: str, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(x: float, y: float, width: float, engine: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR - 1}" fill="{COLOURS[engine]}"/>'


def chart(results: Results) -> str:
    """A panel of bars for each test, each to its own scale from zero."""
    panels, engines = list(results.medians()), results.engines()
    models = list(dict.fromkeys(model for _, speeds in panels for model in speeds))
    left = MARGIN + GAP + CHARACTER_WIDTH * max(map(len, models))
    group_height = len(engines) * BAR + GAP
    panel_height = 2 * MARGIN + len(models) * group_height

    shapes, x = [], MARGIN
    for engine in engines:
        shapes += [bar(x, MARGIN, BAR, engine), text(x + BAR + 5, MARGIN + 10, engine)]
        x += 3 * BAR + CHARACTER_WIDTH * len(engine)
    for index, (test, speeds) in enumerate(panels):
        row, column = divmod(index, PANELS_ACROSS)
        x, top = left + column * PANEL_WIDTH, 4 * MARGIN + row * panel_height
        scale = (PANEL_WIDTH - 60) / max(speed for runs in speeds.values() for speed in runs.values())
        shapes.append(text(x, top - GAP, test.describe(), "title"))
        for model, runs in speeds.items():
            y = top + models.index(model) * group_height
            if column == 0:
                shapes.append(text(x - GAP, y + group_height / 2, model, anchor="end"))
            for engine, speed in runs.items():
                bar_top = y + engines.index(engine) * BAR
                shapes.append(bar(x, bar_top, speed * scale, engine))
                shapes.append(text(x + speed * scale + 4, bar_top + 9, figure(speed), "figure"))

    caption = f"Median tokens/s. {results.caption()}"
    width = max(left + min(len(panels), PANELS_ACROSS) * PANEL_WIDTH, 2 * MARGIN + 6 * len(caption))
    height = 4 * MARGIN + -(-len(panels) // PANELS_ACROSS) * panel_height
    shapes.append(text(MARGIN, height - MARGIN, caption, "caption"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
            f"<title>{escape(caption)}</title><style>{STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{height}" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )
