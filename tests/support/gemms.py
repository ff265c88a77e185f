"""Random grouped GEMMs, and their results in float64 with a bound on the error."""

import dataclasses

import torch
import torch.nn.functional as F
from checkpoints import E2M1
from helpers import assert_same_bits

from ll_ep import moe

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ACTIVATIONS = {
    None: lambda y: y,
    "silu": lambda y: y * y.sigmoid(),
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "relu": lambda y: y.clamp(min=0),
    "relu2": lambda y: y.clamp(min=0) ** 2,
}


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str  # up, gate_up or down
    weights: object = None  # an FP8 dtype, bits, "mxfp4", "nvfp4", or None for the case's dtype
    x: object = None  # an FP8 dtype
    by_block: bool = True
    group: int = 128
    zeros: bool = False
    activation: str | None = "silu"
    rows: str = "expert"  # packed, or sorted
    bias: bool = False
    transposed: bool = False
    width: int = 256
    depth: int = 384

    def __str__(self):
        values = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)]
        return "-".join(f"{name}={value}" for name, value, default in values if value != default)


CASES = [
    Case("gate_up"),
    Case("up", activation="gelu", bias=True, transposed=True, width=70, depth=100),
    Case("gate_up", activation="gelu_tanh", bias=True, rows="packed", width=74, depth=33),
    Case("down", rows="sorted"),
    Case("gate_up", E4M3, E4M3),
    Case("up", E4M3, E4M3, by_block=False, activation="relu2", rows="packed"),
    Case("down", E5M2, E5M2, width=200, depth=200),
    Case("gate_up", E5M2, E5M2, by_block=False, rows="sorted"),
    Case("down", E4M3, rows="packed"),
    Case("up", None, E4M3, activation="relu"),
    Case("gate_up", 4, zeros=True),
    Case("gate_up", 4, group=32, rows="sorted", width=74, depth=160),
    Case("down", 4, group=16, zeros=True, rows="sorted", width=71, depth=48),
    Case("up", 4, E4M3, group=384, activation=None, rows="packed"),
    Case("gate_up", 8, group=64, zeros=True, rows="sorted"),
    Case("down", 8, bias=True),
    Case("gate_up", "mxfp4", E4M3, rows="packed"),
    Case("gate_up", "mxfp4", activation="swiglu_oai", bias=True, width=74, depth=160),
    Case("down", "mxfp4", E5M2, by_block=False, rows="sorted", width=71, depth=32),
    Case("gate_up", "nvfp4", rows="sorted", width=74, depth=144),
    Case("down", "nvfp4", E4M3, bias=True),
]


def _fp8(size, dtype, scale_size):
    scales = (0.5 + torch.rand(scale_size)) / 30
    data, spread = (30 * torch.randn(size)).to(dtype), scales
    for dim, length in enumerate(size):
        if spread.shape[dim] not in (1, length):
            spread = spread.repeat_interleave(128, dim).narrow(dim, 0, length)
    return data, scales, data.double() * spread


def _nibbles(codes, dim):
    even, odd = (
        F.pad(codes.movedim(dim, -1), (0, codes.shape[dim] % 2)).unflatten(-1, (-1, 2)).unbind(-1)
    )
    return (even + 16 * odd).movedim(-1, dim).contiguous()


def _fp4(kind, size):
    """What its constructor takes, and the matrices. Each output has scales of its own size."""
    group = 32 if kind == "mxfp4" else 16
    codes, groups = torch.randint(16, size, dtype=torch.uint8), (*size[:2], size[2] // group)
    if kind == "mxfp4":
        stored = (torch.randint(100, 118, groups) + torch.randint(6, (*size[:2], 1))).byte()
        scales, parts = (stored.double() - 127).exp2(), (stored,)
    else:
        stored, factors = (30 * torch.randn(groups)).to(E4M3), torch.rand(size[:2]) / 500
        scales, parts = stored.double() * factors[..., None], (stored, factors)
    return (_nibbles(codes, 2), *parts), E2M1[codes.long()] * scales.repeat_interleave(group, 2)


def weights_for(case, experts, dtype, device):
    """`Weights`, and their matrices and bias in float64."""
    size, blocks = (experts, case.width, case.depth), (-(-case.width // 128), -(-case.depth // 128))
    bias = torch.randn(size[:2]).to(dtype) * case.bias
    options = {"bias": bias.to(device) if case.bias else None}
    if case.weights in (4, 8):
        bits, groups = case.weights, (*size[:2], case.depth // case.group)
        codes, zeros = (torch.randint(2**bits, s, dtype=torch.uint8) for s in (size, groups))
        zeros = zeros if case.zeros else torch.full_like(zeros, 2 ** (bits - 1))
        scales = ((0.5 + torch.rand(groups)) / 2**bits).to(dtype)
        spread = [part.double().repeat_interleave(case.group, 2) for part in (zeros, scales)]
        exact = (codes - spread[0]) * spread[1]
        if bits == 4:
            codes, zeros = _nibbles(codes, 2), _nibbles(zeros, 1)
        parts = (codes.to(device), scales.to(device), zeros.to(device) if case.zeros else None)
        return moe.Weights.wna16(*parts, bits=bits, **options), exact, bias.double()
    if case.weights in ("mxfp4", "nvfp4"):
        parts, exact = _fp4(case.weights, size)
        make = getattr(moe.Weights, case.weights)
        return make(*(part.to(device) for part in parts), **options), exact, bias.double()
    if case.weights:
        scale_size = (experts, *blocks) if case.by_block else (*size[:2], 1)
        data, scales, exact = _fp8(size, case.weights, scale_size)
        scales = scales if case.by_block else scales[..., 0]
        return moe.Weights(data.to(device), scales.to(device), **options), exact, bias.double()
    data = (torch.randn(size) / case.depth**0.5).to(dtype)
    values = data.mT.contiguous().mT if case.transposed else data
    return moe.Weights(values.to(device), **options), data.double(), bias.double()


def input_for(case, count, dtype):
    """The data, its scales or None, and its value."""
    if case.x is None:
        return (x := torch.randn(count, case.depth).to(dtype)), None, x.double()
    return _fp8((count, case.depth), case.x, (count, -(-case.depth // 128) if case.by_block else 1))


def sort(ids, block, experts, device):
    """As vLLM sorts. The id `experts` stands for one on another rank."""
    entries, owners, flat = [], [], ids.flatten()
    for expert in range(experts + 1):
        chosen = (flat == expert).nonzero().flatten().tolist()
        entries += chosen + [len(flat)] * (-len(chosen) % block)
        owners += [expert if expert < experts else -1] * -(-len(chosen) // block)
    parts = (entries + [0] * (block + 3), [*owners, 0, 0], [len(entries)])  # stale ends
    tensors = [torch.tensor(part, dtype=torch.int32, device=device) for part in parts]
    return moe.SortedRows(*tensors, block, ids.shape[1])


def call(case, x, weights, rows, row_weights=None, **options):
    if case.kind == "down":
        return moe.down_gemm(x, weights, rows, row_weights=row_weights, **options)
    function = moe.up_gemm if case.kind == "up" else moe.gate_up_gemm
    return function(x, weights, rows, activation=case.activation, **options)


def assert_close(case, got, x, matrix, bias, row_weights):
    """Each sum may be off by a float32 rounding per term, and each result by one of its dtype."""
    unit = torch.finfo(got.dtype).eps
    per_term = (case.depth + 8) * 2**-24
    per_term += unit / 2 if case.weights in (4, 8) else 0  # integers are scaled in that dtype
    if case.x and case.weights in (case.x, "mxfp4"):
        # Hopper's FP8 tensor cores cut each term off 13 bits below the largest, or below the sum so
        # far. That costs more with MXFP4, whose groups differ in size: 3.1 * 2^-12 at worst, in
        # nine million sums of a bit-exact model.
        per_term += 2**-10 if case.weights == "mxfp4" else 2**-12
    sums, slack = x @ matrix.T + bias, per_term * (x.abs() @ matrix.abs().T + bias.abs())
    if case.kind == "down":
        right, slack = sums * row_weights[:, None], slack * row_weights[:, None]
    elif case.activation == "swiglu_oai":
        gate, up = sums[:, 0::2].clamp(max=7), sums[:, 1::2].clamp(-7, 7) + 1
        gate, off = gate * (1.702 * gate).sigmoid(), 1.2 * slack[:, 0::2] + 2**-20 * gate.abs()
        right, slack = gate * up, off * (up.abs() + slack[:, 1::2]) + gate.abs() * slack[:, 1::2]
    else:
        steepest = 2 * (sums.abs() + slack) if case.activation == "relu2" else 1.2
        right, off = ACTIVATIONS[case.activation](sums), steepest * slack + 2**-20 * sums.abs()
        if case.kind == "gate_up":
            half = case.width // 2
            (right, off), (up, slack) = (
                (right[:, :half], off[:, :half]),
                (sums[:, half:], slack[:, half:]),
            )
            right, off = right * up, off * (up.abs() + slack) + right.abs() * slack
        slack = off
    excess = (got.double().cpu() - right).abs() - (slack + unit * right.abs() + 2**-24)
    assert (excess <= 0).all(), f"{case}: off by {excess.max()} more than allowed"


def check(case, dtype, device, counts=(70, 0, 1, 17, 0), alone=True):
    """Also that unused rows are left alone, and that a row's bits are the same without the rest."""
    experts, capacity = len(counts), max(counts) + 2
    weights, matrices, bias = weights_for(case, experts, dtype, device)
    owners = torch.arange(experts).repeat_interleave(torch.tensor(counts))
    sources = torch.arange(len(owners))
    rows, leading = torch.tensor(counts, dtype=torch.int32, device=device), (-1,)
    if case.rows == "sorted":
        owners = F.pad(owners, (0, 4), value=experts)[torch.randperm(len(owners) + 4)]
        rows = sort(owners.view(-1, 2), 16 if case.weights else 64, experts, device)
        sources = torch.arange(len(owners)) // (1 if case.kind == "down" else 2)
    elif case.rows == "expert":
        used = torch.arange(capacity) < torch.tensor(counts)[:, None]
        owners = torch.arange(experts)[:, None].where(used, -1).flatten()
        sources, leading = torch.arange(len(owners)), (experts, capacity)
    else:
        owners = F.pad(owners, (0, 3), value=-1)
        sources = torch.arange(len(owners))

    data, scales, exact = input_for(case, int(sources.max()) + 1, dtype)
    data.view(torch.uint8)[sources[owners < 0]] = 255  # NaN in any dtype
    x = tuple(t if t is None else t.view(*leading, t.shape[1]).to(device) for t in (data, scales))
    gains, width = torch.rand(len(owners)), case.width // (1 + (case.kind == "gate_up"))
    out = torch.full((len(owners), width), 77, dtype=dtype, device=device)
    placed = (gains.view(leading).to(device), out.view(*leading, width))
    assert call(case, x, weights, rows, placed[0], out=placed[1]) is placed[1]

    assert (out[owners < 0] == 77).all() and (out[owners == experts] == 0).all()
    for expert in range(experts):
        own = owners == expert
        parts = (exact[sources[own]], matrices[expert], bias[expert], gains[own].double())
        assert_close(case, out[own], *parts)
    if alone and case.rows != "sorted":
        last, rows = counts[0] // 2, torch.zeros_like(rows)
        rows[0], placed[0].view(-1)[0] = 1, gains[last]
        for part in filter(torch.is_tensor, x):
            part.flatten(0, -2)[0] = part.flatten(0, -2)[last]
        single = call(case, x, weights, rows, placed[0], out=torch.empty_like(placed[1]))
        assert_same_bits(single.flatten(0, -2)[0], out[last])
