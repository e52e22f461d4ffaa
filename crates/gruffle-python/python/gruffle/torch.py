"""gruffle's quantized matmul and selective scan, on PyTorch's CUDA tensors and current stream.

No call waits for the GPU, so a CUDA graph can capture any. Neither op has a gradient. Calls of one object on different
streams are put in order, but a graph's replay is not: it must not overlap another use of the same object.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from . import _native
from ._errors import InvalidError

__all__ = ["Linear", "Matmul", "Scan"]

Device: TypeAlias = "torch.device | str | int"
_MAX_TOKENS = 4096
# Kernels load this many bytes at a time.
_ALIGNMENT = 16


class _Op:
    """Kernels that are bound to one GPU, and whose calls share scratch memory."""

    def __init__(self, device: Device) -> None:
        device = torch.device(device)
        if device.type != "cuda" or torch.version.cuda is None or not torch.cuda.is_available():
            raise InvalidError(f"the kernels need an NVIDIA GPU that PyTorch can use, and {device} is none")
        self.device = torch.device(
            "cuda", torch.cuda.current_device() if device.index is None else device.index
        )
        self._last_stream: torch.cuda.Stream | None = None
        self._launching = threading.Lock()

    def _address(
        self, name: str, tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> int:
        if tensor.device != self.device:
            raise InvalidError(f"`{name}` is on {tensor.device}, but the weights are on {self.device}")
        if tensor.dtype != dtype:
            raise InvalidError(f"`{name}` must be {dtype}, not {tensor.dtype}")
        if tensor.shape != tuple(shape):
            raise InvalidError(f"`{name}` must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")
        if not tensor.is_contiguous():
            raise InvalidError(f"`{name}` must be contiguous, but has the strides {tensor.stride()}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InvalidError(
                f"`{name}` needs a gradient, which this op lacks: call it under torch.no_grad()"
            )
        address: int = tensor.data_ptr()
        if address % _ALIGNMENT:
            raise InvalidError(f"`{name}` must start at a multiple of {_ALIGNMENT} bytes, so clone it")
        return address

    @contextlib.contextmanager
    def _stream(self) -> Iterator[int]:
        with self._launching, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            # A capture cannot wait for work outside it, and PyTorch synchronizes before one.
            if not torch.cuda.is_current_stream_capturing():
                if self._last_stream is not None and self._last_stream.cuda_stream != stream.cuda_stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield stream.cuda_stream


def _check_apart(name: str, written: torch.Tensor, *others: torch.Tensor) -> None:
    start = written.data_ptr()
    if any(it.data_ptr() < start + written.nbytes and start < it.data_ptr() + it.nbytes for it in others):
        raise InvalidError(f"`{name}` overlaps another tensor of the call")


class Matmul(_Op):
    """A quantized matrix on a GPU. Make one with `from_gguf`, `from_blocks` or `quantize`.

    It keeps scratch memory for `max_tokens` rows of input, and takes a longer input in parts.
    """

    def __init__(self, weights: _native.Weights, device: Device, max_tokens: int) -> None:
        super().__init__(device)
        if max_tokens < 1:
            raise InvalidError(f"max_tokens must be 1 or more, not {max_tokens}")
        self.format, self.rows, self.columns = weights.format, weights.rows, weights.columns
        # Each part then starts at an aligned address, whatever the width.
        self._part = math.ceil(max_tokens / 8) * 8
        with torch.cuda.device(self.device):
            self._native = _native.Matmul(weights, self.device.index, self._part)

    @classmethod
    def from_gguf(
        cls,
        path: str | os.PathLike[str],
        name: str,
        *,
        device: Device = "cuda",
        max_tokens: int = _MAX_TOKENS,
    ) -> Matmul:
        """Takes a file's tensor, such as `blk.0.ffn_up.weight`."""
        return cls(_native.Weights.from_gguf(path, name), device, max_tokens)

    @classmethod
    def from_blocks(
        cls,
        blocks: bytes,
        format: str,
        rows: int,
        columns: int,
        *,
        device: Device = "cuda",
        max_tokens: int = _MAX_TOKENS,
    ) -> Matmul:
        """Takes a matrix as a GGUF file has it."""
        return cls(_native.Weights(format, rows, columns, bytes(blocks)), device, max_tokens)

    @classmethod
    def quantize(
        cls, weight: torch.Tensor, format: str, *, device: Device = "cuda", max_tokens: int = _MAX_TOKENS
    ) -> Matmul:
        """Rounds a matrix of rows x columns to a format such as `Q4_K`, on one thread of the CPU."""
        if weight.dim() != 2:
            raise InvalidError(f"a matrix has 2 dimensions, not {weight.dim()}")
        floats = weight.detach().to("cpu", torch.float32).numpy().tobytes()
        return cls(
            _native.Weights.quantize(format, weight.shape[0], weight.shape[1], floats), device, max_tokens
        )

    def __call__(
        self, x: torch.Tensor, *, bias: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns `x @ weights.T + bias` in the type of `x`, which is contiguous and ends in the columns.

        That type is f32, f16 or bf16. A bias is always f32.
        """
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InvalidError(f"`x` must be torch.float32, float16 or bfloat16, not {x.dtype}")
        leading = x.shape[:-1]
        source = self._address("x", x, (*leading, self.columns), x.dtype)
        biases = None if bias is None else self._address("bias", bias, (self.rows,))
        if out is None:
            out = x.new_empty((*leading, self.rows))
        else:
            _check_apart("out", out, x, *([] if bias is None else [bias]))
        target, tokens = self._address("out", out, (*leading, self.rows), x.dtype), math.prod(leading)
        with self._stream() as stream:
            for first in range(0, tokens, self._part):
                skipped, count = first * x.element_size(), min(self._part, tokens - first)
                part = source + skipped * self.columns, target + skipped * self.rows
                if x.dtype == torch.float32:
                    self._native.launch(*part, count, stream)
                else:
                    self._native.launch_half(x.dtype == torch.bfloat16, *part, biases, count, stream)
        return out.add_(bias) if bias is not None and x.dtype == torch.float32 else out


class Linear(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Stands in for `torch.nn.Linear` in inference, on f32, f16 or bf16. Its matrix stays on its GPU."""

    def __init__(self, matmul: Matmul, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        if bias is not None and bias.shape != (matmul.rows,):
            raise InvalidError(f"`bias` must have the shape ({matmul.rows},), not {tuple(bias.shape)}")
        self.matmul, self.in_features, self.out_features = matmul, matmul.columns, matmul.rows
        self.register_buffer(
            "bias", None if bias is None else bias.detach().to(matmul.device, torch.float32, copy=True)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # A module's `half()` converts the bias too, and a slice may start at any address.
        bias = None if self.bias is None else self.bias.float()
        is_usable = x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0
        return self.matmul(x if is_usable else x.clone(memory_format=torch.contiguous_format), bias=bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.matmul.format}, bias={self.bias is not None}"


class Scan(_Op):
    """The selective scan of Mamba-1 or Mamba-2. Each token takes each channel's state `h` one step on:

        step = softplus(dt + dt_bias)
        h = h * exp(step * a) + step * x * b
        output = h . c + d * x

    `a` is -exp(A_log): channels x state size for Mamba-1, and a number for each head for Mamba-2.
    `dt_bias` and `d` have a number for each head, and in Mamba-1 each channel is a head.
    """

    def __init__(
        self,
        a: torch.Tensor,
        dt_bias: torch.Tensor,
        d: torch.Tensor,
        *,
        state_size: int,
        head_size: int = 1,
        groups: int = 1,
        device: Device = "cuda",
        max_tokens: int = _MAX_TOKENS,
    ) -> None:
        super().__init__(device)
        is_mamba1 = a.dim() == 2
        if is_mamba1 and (head_size, groups, a.shape) != (1, 1, (d.numel(), state_size)):
            raise InvalidError("Mamba-1 has an `a` of channels x state size, and neither heads nor groups")
        self.heads, self.channels = d.numel(), d.numel() * head_size
        self.state_size, self.groups, self.max_tokens = state_size, groups, max_tokens
        weights = [it.detach().flatten().tolist() for it in (a, dt_bias, d)]
        with torch.cuda.device(self.device):
            self._native = _native.Scan(
                weights, None if is_mamba1 else head_size, state_size, groups, self.device.index, max_tokens
            )

    def __call__(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        b: torch.Tensor,
        c: torch.Tensor,
        states: torch.Tensor,
        lengths: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Returns tokens x channels, and changes `states` in place. A new sequence starts from zeros.

        `x` is tokens x channels, `dt` tokens x heads, `b` and `c` tokens x groups x state size, and `states`
        sequences x channels x state size. `lengths` has the tokens of each sequence, which follow each other.
        """
        lengths = [len(x)] if lengths is None else list(lengths)
        if any(length < 0 for length in lengths):
            raise InvalidError("a sequence's length cannot be negative")
        if (tokens := sum(lengths)) > self.max_tokens:
            raise InvalidError(
                f"the call has {tokens} tokens, but the scan's max_tokens is {self.max_tokens}"
            )
        addresses = [
            self._address("x", x, (tokens, self.channels)),
            self._address("dt", dt, (tokens, self.heads)),
            self._address("b", b, (tokens, self.groups, self.state_size)),
            self._address("c", c, (tokens, self.groups, self.state_size)),
            self._address("states", states, (len(lengths), self.channels, self.state_size)),
        ]
        _check_apart("states", states, x, dt, b, c)
        out = torch.empty_like(x)
        with self._stream() as stream:
            self._native.launch([*addresses, out.data_ptr()], lengths, stream)
        return out
