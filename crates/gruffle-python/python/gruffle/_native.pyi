from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict, final, type_check_only

__all__ = [
    "VERSION",
    "Engine",
    "Job",
    "Matmul",
    "Scan",
    "Weights",
    "main",
    "set_site_packages",
    "wait_for_closing_engines",
]

VERSION: str

def main(arguments: Sequence[str]) -> int: ...
def wait_for_closing_engines() -> None: ...
def set_site_packages(folders: Sequence[str]) -> None: ...

@type_check_only
class Update(TypedDict):
    index: int
    token: int | None
    text: str
    reasoning: str
    tool_calls: list[tuple[str, str, str]]
    logprobs: tuple[float, list[tuple[int, float]]] | None
    embedding: list[float]
    finish: tuple[Literal["end", "stop", "max_tokens", "context_full", "dead_end"], int, int] | None

@final
class Job:
    def wait(self) -> list[Update]: ...
    def cancel(self) -> None: ...

@final
class Engine:
    def __new__(cls, model: str | PathLike[str], options: Mapping[str, object]) -> Engine: ...
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def context(self) -> int: ...
    def chat(
        self, chats: Sequence[object], chat_settings: Mapping[str, object], settings: Mapping[str, object]
    ) -> Job: ...
    def complete(self, prompts: Sequence[object], settings: Mapping[str, object]) -> Job: ...
    def embed(self, texts: Sequence[str], dimensions: int | None, truncate: bool, normalize: bool) -> Job: ...
    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> Job: ...
    def tokenize(self, text: str, add_special: bool) -> list[int]: ...
    def detokenize(self, tokens: Sequence[int]) -> str: ...
    def close(self) -> None: ...

@final
class Weights:
    def __new__(cls, format: str, rows: int, columns: int, blocks: bytes) -> Weights: ...
    @staticmethod
    def from_gguf(path: str | PathLike[str], name: str) -> Weights: ...
    @staticmethod
    def quantize(format: str, rows: int, columns: int, floats: bytes) -> Weights: ...
    @property
    def format(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...

@final
class Matmul:
    def __new__(cls, weights: Weights, ordinal: int, max_tokens: int) -> Matmul: ...
    def launch(self, input: int, output: int, tokens: int, stream: int) -> None: ...
    def launch_half(
        self, is_bf16: bool, input: int, output: int, biases: int | None, tokens: int, stream: int
    ) -> None: ...

@final
class Scan:
    def __new__(
        cls,
        weights: Sequence[Sequence[float]],
        head_size: int | None,
        state_size: int,
        groups: int,
        ordinal: int,
        max_tokens: int,
    ) -> Scan: ...
    def launch(self, addresses: Sequence[int], lengths: Sequence[int], stream: int) -> None: ...
