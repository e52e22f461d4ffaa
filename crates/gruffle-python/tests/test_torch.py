"""The kernels from PyTorch, against the `gguf` package's widened weights and a plain loop. They need a GPU."""

import importlib.util
import itertools
import unittest

import gguf
import gruffle
from support import tiny_file

if importlib.util.find_spec("torch"):
    import torch
    from gruffle.torch import Linear, Matmul, Scan

needs_gpu = unittest.skipUnless(
    importlib.util.find_spec("torch") and torch.cuda.is_available(), "there is no PyTorch with a GPU"
)


def error(found: "torch.Tensor", expected: "torch.Tensor") -> float:
    return float((found.double() - expected).square().sum() / expected.square().sum())


def random(*shape: int) -> "torch.Tensor":
    return torch.randn(*shape, device="cuda")


@needs_gpu
class Matmuls(unittest.TestCase):
    def setUp(self) -> None:
        tensor = next(it for it in gguf.GGUFReader(tiny_file()).tensors if it.name == "blk.0.ffn_up.weight")
        self.blocks = tensor.data.tobytes()
        self.weights = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), device="cuda").double()
        self.matmul = Matmul.from_gguf(tiny_file(), tensor.name, max_tokens=128)
        self.rows, self.columns = self.weights.shape
        self.tolerance = 1e-6 if torch.cuda.get_device_capability() == (9, 0) else 5e-4

    def test_any_number_of_tokens_is_within_the_documented_error(self) -> None:
        for leading in [(), (1,), (2, 3), (128,), (300,)]:
            x = random(*leading, self.columns)
            self.assertLess(error(self.matmul(x), x.double() @ self.weights.T), self.tolerance)
        self.assertEqual(self.matmul(random(0, self.columns)).shape, (0, self.rows))
        same = Matmul.from_blocks(self.blocks, "q8_0", self.rows, self.columns, max_tokens=128)
        self.assertTrue(torch.equal(same(x), self.matmul(x)))
        rounded = Matmul.quantize(self.weights, "Q4_K", max_tokens=128)
        self.assertLess(error(rounded(x), x.double() @ self.weights.T), 0.01)

    def test_linear_keeps_the_type_and_adds_the_bias(self) -> None:
        odd = Matmul.from_blocks(self.blocks[: len(self.blocks) // self.rows * 33], "q8_0", 33, self.columns)
        dtypes = [torch.float32, torch.float16, torch.bfloat16]
        for matmul, dtype, tokens in itertools.product([self.matmul, odd], dtypes, [1, 3, 9, 300]):
            x, bias = random(self.columns, tokens).to(dtype).T, random(matmul.rows)
            y = Linear(matmul, bias)(x)
            self.assertEqual(y.dtype, dtype)
            expected = x.double() @ self.weights[: matmul.rows].T + bias
            self.assertLess(error(y, expected), self.tolerance + torch.finfo(dtype).eps ** 2 / 4)
            self.assertTrue(matmul(torch.full_like(x, torch.nan).contiguous()).isnan().all())

    def test_another_stream_and_a_graph_give_the_same_bits(self) -> None:
        x, graph = random(40, self.columns), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = self.matmul(x)
        x.normal_()
        graph.replay()
        expected = self.matmul(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            other = self.matmul(x)
        torch.cuda.synchronize()
        self.assertTrue(torch.equal(captured, expected) and torch.equal(other, expected))

    def test_a_wrong_tensor_is_refused_with_its_cause(self) -> None:
        x = random(4, self.columns)
        for wrong, cause in [
            (x.cpu(), "is on cpu"),
            (x.double(), "float32"),
            (x[:, 1:], "shape"),
            (x[::2], "contiguous"),
            (x.flatten()[1 : self.columns + 1], "16 bytes"),
            (x.clone().requires_grad_(), "gradient"),
        ]:
            self.assertRaisesRegex(gruffle.InvalidError, cause, self.matmul, wrong)
        self.assertRaisesRegex(gruffle.InvalidError, "overlaps", self.matmul, x, out=x)
        self.assertRaisesRegex(gruffle.InvalidError, "no tensor", Matmul.from_gguf, tiny_file(), "none")


@needs_gpu
class Scans(unittest.TestCase):
    def test_both_kinds_agree_with_a_loop(self) -> None:
        size, lengths = 16, [70, 1, 9]
        for heads, head_size, groups, a in [(96, 1, 1, random(96, size)), (4, 64, 2, random(4))]:
            channels, a, dt_bias, d = heads * head_size, -a.exp(), random(heads), random(heads)
            x, dt, b, c = (
                random(80, channels),
                random(80, heads),
                random(80, groups, size),
                random(80, groups, size),
            )
            states = random(len(lengths), channels, size)

            def spread(tensor: torch.Tensor, channels: int = channels) -> torch.Tensor:
                return tensor.double().repeat_interleave(channels // len(tensor), 0)

            expected, ends = [], states.double()
            for token, sequence in enumerate(it for it, length in enumerate(lengths) for _ in range(length)):
                step = spread(torch.nn.functional.softplus(dt[token] + dt_bias))[:, None]
                decay = (step * spread(a).view(channels, -1)).exp()
                ends[sequence] = ends[sequence] * decay + step * x[token, :, None] * spread(b[token])
                expected.append((ends[sequence] * spread(c[token])).sum(1) + spread(d) * x[token])

            scan = Scan(a, dt_bias, d, state_size=size, head_size=head_size, groups=groups)
            self.assertLess(error(scan(x, dt, b, c, states, lengths), torch.stack(expected)), 5e-7)
            self.assertLess(error(states, ends), 5e-7)
            self.assertRaisesRegex(gruffle.InvalidError, "`states`", scan, x, dt, b, c, states)
