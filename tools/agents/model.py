"""Writes a GGUF model whose weights make it follow a script, so that the server needs nothing made for tests.

Some tokens mark a place in the script: the cue of each turn, and the texts that the model says. The one attention
head finds the latest place that the context holds. That place and the last token then choose the next token. No
prompt is ever split into one of the model's own texts, so each turn starts at its cue.
"""

import itertools
import math
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[np.float32]]

KINDS = ["attention", "window", "hybrid"]
CONTEXT = 262_144
HEAD = 64
# The residual stream holds a constant, a token's own place, the token itself, and the place that attention found.
CONSTANT, OWN_PLACE, TOKEN, FOUND_PLACE = range(0, 4 * HEAD, HEAD)
WIDTH = 4 * HEAD
# The constant dwarfs the rest of the stream, so RMSNorm scales every token alike.
LARGE = 64.0
# A later place must outweigh a whole context of earlier ones in attention's softmax.
SCORE_STEP = 24.0
LOGIT_STEP = 60.0


@dataclass
class Turn:
    cue: str
    """A word that only the result of the turn before can bring into the prompt. The first turn has none."""
    says: list[str]
    """Its texts and markers, up to the one that ends it."""


@dataclass
class Markers:
    control: list[str]
    user_defined: list[str]
    bos: str
    eos: str


@dataclass
class Script:
    """The turns as token ids."""

    turns: list[tuple[int | None, list[int]]]
    own_texts: range
    """The tokens that only the model can say. They are the vocabulary's last."""


def write(path: Path, turns: list[Turn], markers: Markers, template: str, kind: str) -> None:
    writer = gguf.GGUFWriter(path, "nemotron_h" if kind == "hybrid" else "llama")
    writer.add_chat_template(template)
    tensors = scripted_weights(add_vocabulary(writer, turns, markers))
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(1)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    idle = add_mamba_layer(writer) if kind == "hybrid" else add_llama_layers(writer, kind == "window")
    # A file that ends in zeros would be taken for an unfinished download.
    for name, tensor in (idle | tensors).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, turns: list[Turn], markers: Markers) -> Script:
    letters = string.ascii_lowercase
    pairs = list(itertools.product(spell(" ") + letters, letters))
    merges = pairs + list(itertools.product(map("".join, pairs), letters))
    ordinary = [*gguf.vocab.bytes_to_unicode().values(), *map("".join, merges)]
    kinds = dict.fromkeys(ordinary, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys([markers.bos, markers.eos, *markers.control], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(
        [*markers.user_defined, *(turn.cue for turn in turns[1:])], gguf.TokenType.USER_DEFINED
    )
    ids = {token: index for index, token in enumerate(kinds)}
    tokens = list(kinds)

    def token_for(text: str) -> int:
        """A text gets a new token each time that it is said, since each time is another place in the script."""
        if spell(text) in ids and all(text != turn.cue for turn in turns):
            return ids[spell(text)]
        tokens.append(spell(text))
        return len(tokens) - 1

    script = [(ids.get(turn.cue), [token_for(text) for text in turn.says]) for turn in turns]
    own_texts = range(len(kinds), len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([*kinds.values(), *(gguf.TokenType.NORMAL for _ in own_texts)])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(ids[markers.bos])
    writer.add_eos_token_id(ids[markers.eos])
    return Script(script, own_texts)


def spell(text: str) -> str:
    """A text as byte-level BPE spells it. Markers and cues are printable ASCII, and so stay as they are."""
    alphabet = gguf.vocab.bytes_to_unicode()
    return "".join(alphabet[byte] for byte in text.encode())


def scripted_weights(script: Script) -> Tensors:
    embedding, output = zeros(script.own_texts.stop, WIDTH), zeros(script.own_texts.stop, WIDTH)
    embedding[:, [CONSTANT, OWN_PLACE]] = LARGE, 1
    said = sorted({token for _, says in script.turns for token in says})
    if len(said) + len(script.turns) > HEAD:
        raise ValueError("the script has too many tokens")
    embedding[said, TOKEN + np.arange(len(said))] = 1
    places = itertools.count(1)

    def mark_place(token: int) -> int:
        place = next(places)
        embedding[token, [OWN_PLACE, OWN_PLACE + place]] = 0, 1
        return place

    for cue, says in script.turns:
        place = 0 if cue is None else mark_place(cue)
        for last, token in zip([None, *says], says, strict=False):
            # The place narrows the choice to a few tokens, and the last token picks one. Else the first wins.
            output[token, FOUND_PLACE + place] = (5 if last is None else 4) * LOGIT_STEP
            if last is not None:
                output[token, TOKEN + said.index(last)] = 2 * LOGIT_STEP
            if token in script.own_texts:
                place = mark_place(token)

    # The last pair of a head is the one that RoPE turns least.
    query, key = zeros(HEAD, WIDTH), zeros(HEAD, WIDTH)
    query[-1, CONSTANT] = math.sqrt(HEAD) / LARGE
    key[-1, OWN_PLACE : OWN_PLACE + HEAD] = SCORE_STEP * np.arange(HEAD)
    return {
        "token_embd.weight": embedding,
        "blk.0.attn_norm.weight": identity_norm(),
        "blk.0.attn_q.weight": query,
        "blk.0.attn_k.weight": key,
        "blk.0.attn_v.weight": np.eye(HEAD, WIDTH, OWN_PLACE, dtype=np.float32),
        "blk.0.attn_output.weight": np.eye(WIDTH, HEAD, -FOUND_PLACE, dtype=np.float32),
        "output.weight": output,
        "output_norm.weight": identity_norm(),
    }


def add_llama_layers(writer: gguf.GGUFWriter, has_window: bool) -> Tensors:
    """Feed-forwards that add nothing, and a second layer like them with a sliding window, whose pages are handed on."""
    layers = 2 if has_window else 1
    writer.add_block_count(layers)
    writer.add_head_count_kv(1)
    writer.add_feed_forward_length(HEAD)
    writer.add_rope_dimension_count(HEAD)
    writer.add_rope_freq_base(1e12)
    if has_window:
        writer.add_sliding_window(128)
        writer.add_sliding_window_pattern([False, True])
    layer = dict.fromkeys(["attn_norm", "ffn_norm"], identity_norm())
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"], zeros(HEAD, WIDTH))
    layer |= dict.fromkeys(["attn_output", "ffn_down"], zeros(WIDTH, HEAD))
    return {f"blk.{index}.{name}.weight": tensor for index in range(layers) for name, tensor in layer.items()}


def add_mamba_layer(writer: gguf.GGUFWriter) -> Tensors:
    """A Mamba-2 layer that adds nothing. It still has state, so a prefix is reused only from a snapshot."""
    inner, state, taps = 64, 16, 4
    writer.add_block_count(2)
    writer.add_head_count_kv([1, 0])
    writer.add_feed_forward_length([0, 0])
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_time_step_rank(1)
    writer.add_ssm_group_count(1)
    return {
        "blk.1.attn_norm.weight": identity_norm(),
        "blk.1.ssm_in.weight": zeros(2 * inner + 2 * state + 1, WIDTH),
        "blk.1.ssm_conv1d.weight": zeros(inner + 2 * state, taps),
        "blk.1.ssm_conv1d.bias": zeros(inner + 2 * state),
        "blk.1.ssm_a": zeros(1, 1) - 1,
        "blk.1.ssm_dt.bias": zeros(1),
        "blk.1.ssm_d": zeros(1, 1),
        "blk.1.ssm_norm.weight": zeros(1, inner),
        "blk.1.ssm_out.weight": zeros(WIDTH, inner),
    }


def identity_norm() -> NDArray[np.float32]:
    return np.full(WIDTH, LARGE / math.sqrt(WIDTH), dtype=np.float32)


def zeros(*shape: int) -> NDArray[np.float32]:
    return np.zeros(shape, dtype=np.float32)
