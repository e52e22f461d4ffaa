"""How each family of models writes its reasoning, its answers and its calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from model import Markers


@dataclass
class Call:
    name: str
    arguments: dict[str, str]


@dataclass
class Family:
    sign: str
    """A text that only this family's templates have."""
    markers: Markers
    say: Callable[[str, Call | str], list[str]]
    """The texts and markers of a turn with this reasoning, and this call or answer."""


def qwen(thought: str, act: Call | str) -> list[str]:
    reasoning = [f"{thought}\n", "</think>"]
    if isinstance(act, str):
        return [*reasoning, f"\n\n{act}", "<|im_end|>"]
    fields = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in act.arguments.items())
    call = f"\n<function={act.name}>\n{fields}</function>\n"
    return [*reasoning, "\n", "<tool_call>", call, "</tool_call>", "<|im_end|>"]


def gpt_oss(thought: str, act: Call | str) -> list[str]:
    reasoning = [
        "<|channel|>",
        "analysis",
        "<|message|>",
        thought,
        "<|end|>",
        "<|start|>",
        "assistant",
        "<|channel|>",
    ]
    if isinstance(act, str):
        return [*reasoning, "final", "<|message|>", act, "<|return|>"]
    header = [f"commentary to=functions.{act.name} ", "<|constrain|>", "json", "<|message|>"]
    return [*reasoning, *header, json.dumps(act.arguments), "<|call|>"]


def gemma(_thought: str, act: Call | str) -> list[str]:
    """Gemma 4 reasons only when it is asked to."""
    if isinstance(act, str):
        return [act, "<turn|>"]
    says = ["<|tool_call>"]
    for index, (key, value) in enumerate(act.arguments.items()):
        says += [f",{key}:" if index else f"call:{act.name}{{{key}:", '<|"|>', value, '<|"|>']
    return [*says, "}", "<tool_call|>", "<|tool_response>"]


def mistral(_thought: str, act: Call | str) -> list[str]:
    if isinstance(act, str):
        return [act, "</s>"]
    return ["[TOOL_CALLS]", act.name, "[ARGS]", json.dumps(act.arguments), "</s>"]


QWEN_TEXT = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
GPT_OSS_CONTROL = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>"
GEMMA_CONTROL = "<|turn> <turn|> <|tool> <tool|> <|think|>"
GEMMA_TEXT = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
MISTRAL_CONTROL = """[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
    [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [TOOL_CONTENT] [/TOOL_RESULTS]"""

FAMILIES = [
    Family("<function=", Markers(["<|im_start|>"], QWEN_TEXT.split(), "<|endoftext|>", "<|im_end|>"), qwen),
    Family("<|call|>", Markers(GPT_OSS_CONTROL.split(), [], "<|startoftext|>", "<|return|>"), gpt_oss),
    Family("<|tool_call>", Markers(GEMMA_CONTROL.split(), GEMMA_TEXT.split(), "<bos>", "<eos>"), gemma),
    Family("[ARGS]", Markers(MISTRAL_CONTROL.split(), [], "<s>", "</s>"), mistral),
]


def of_template(template: str) -> Family | None:
    return next((family for family in FAMILIES if family.sign in template), None)
