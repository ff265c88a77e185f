"""Bad arguments get a clear error before anything is sent, and the buffer stays usable."""

import dataclasses

import pytest
import torch
from helpers import (
    PAIR,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    return_all,
    send_all,
    tokens,
    wait_all,
)

import ll_ep

BAD_DISPATCHES = [
    ("x", lambda x: x.float(), TypeError, r"x has dtype torch.float32.*torch.bfloat16"),
    ("x", lambda x: x.tolist(), TypeError, "x is a list"),
    ("x", lambda x: x[:, :100], ValueError, r"x has shape \[8, 100\].*\[T, 384\]"),
    ("x", lambda x: x[0], ValueError, r"x has shape \[384\]"),
    ("x", lambda x: x[0, 0], ValueError, r"x has shape \[\]"),
    ("x", lambda x: x.t().contiguous().t(), ValueError, r"x has strides \[1, 8\]"),
    ("x", lambda x: x.to("meta"), ValueError, "x is on meta"),
    ("x", lambda x: x.to_sparse(), ValueError, "x is sparse"),
    ("topk_idx", lambda ids: ids.short(), TypeError, "topk_idx has dtype torch.int16"),
    ("topk_idx", lambda ids: ids[1:], ValueError, r"topk_idx has shape \[7, 3\].*\[8, 3\]"),
    ("topk_idx", lambda ids: ids[:1].expand(8, 3), ValueError, "topk_idx has strides"),
    ("topk_weights", lambda w: w.bfloat16(), TypeError, "topk_weights has dtype"),
    ("topk_weights", lambda w: w[:, :2], ValueError, "topk_weights has shape"),
    ("quant", lambda _: "int8", ValueError, "quant='int8'"),
    ("quant", lambda _: False, ValueError, "quant=False"),
]


def test_bad_dispatches(local, device, rng):
    buffers = local(SMALL, device)
    good = tokens(SMALL, 8, rng).to(device)._asdict() | {"quant": None}
    for name, spoil, error, message in BAD_DISPATCHES:
        with pytest.raises(error, match=message):
            buffers[0].dispatch(**good | {name: spoil(good[name])}, async_op=True)
    assert_round_trip(buffers, batches(SMALL, rng))


def test_bad_combines(local, device, rng):
    buffers, everyones = local(SMALL, device), batches(SMALL, rng, [8] * 4)
    foreign = wait_all(send_all(local(SMALL, device), everyones))[0]
    sent = send_all(buffers, everyones, "fp8")
    received = wait_all(sent)
    y, x = received[0].dequantize(), everyones[0].x.to(device)
    for arguments, error, message in [
        ({"y": received[0].x}, TypeError, "y has dtype torch.float8_e4m3fn"),
        ({"y": y[:, :8]}, ValueError, r"y has shape \[3, 8, 384\].*\[3, 32, 384\]"),
        ({"y": y[:1].expand_as(y)}, ValueError, "y has strides"),
        ({"recv": foreign}, ValueError, "recv is from another buffer"),
        ({"recv": received[1]}, ValueError, "recv is from another buffer"),
        ({"recv": sent[0]}, TypeError, r"recv is a Pending; pass what its wait\(\) returns"),
        ({"topk_weights": torch.ones(7, 3, device=device)}, ValueError, "topk_weights has shape"),
        ({"out": x[:7]}, ValueError, "out has shape"),
        ({"out": x.half()}, TypeError, "out has dtype"),
    ]:
        with pytest.raises(error, match=message):
            buffers[0].combine(**{"y": y, "recv": received[0]} | arguments, async_op=True)
    for out, batch in zip(wait_all(return_all(buffers, received)), everyones, strict=True):
        assert_same_bits(out, expected(batch, "fp8"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("dtype", torch.float64, TypeError),
        ("device", "tpu", ValueError),
        ("device", "meta", ValueError),
        ("device", "cuda:99", ValueError),
        ("transport", "nccl", ValueError),
        ("transport", "nvshmem", ValueError),
        ("timeout", 0, ValueError),
        ("timeout", float("inf"), ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", None, TypeError),
        ("on_timeout", "ignore", ValueError),
        ("unmapped", "all", TypeError),
    ],
)
def test_bad_constructor_arguments(name, value, error):
    with pytest.raises(error, match=f"{name}={value!r}"):
        join(None, PAIR, **{"device": "cpu", name: value})


def test_a_closed_buffer_refuses_calls(local, device, rng):
    (buffer,) = local(dataclasses.replace(PAIR, world_size=1), device)
    batch = tokens(PAIR, 3, rng).to(device)
    recv, pending = buffer.dispatch(*batch), buffer.dispatch(*batch, async_op=True)
    buffer.close()
    buffer.close()
    calls = [lambda: buffer.dispatch(*batch), lambda: buffer.combine(recv.x, recv), pending.wait]
    for call in [*calls, buffer.check, buffer.reset, buffer.stats]:
        with pytest.raises(ll_ep.Error, match="closed"):
            call()
    assert recv.counts.sum() <= 6  # results stay readable


def test_global_settings_change_nothing(local, device, rng):
    everyones = batches(SMALL, rng, [8] * 4)
    for batch in everyones:
        batch.x[0] *= 2.0**-126  # subnormal sums
    right = [ll_ep.reference.round_trip(*batch, lambda _, rows: rows) for batch in everyones]
    inputs = [batch.to(device) for batch in everyones]
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_flush_denormal(True)
        torch.use_deterministic_algorithms(True)
        with torch.device("meta"), torch.autocast(device, torch.float16), torch.inference_mode():
            buffers = local(SMALL, device)
            pairs = zip(buffers, wait_all(send_all(buffers, inputs)), strict=True)
            outputs = wait_all([b.combine(recv.x, recv, async_op=True) for b, recv in pairs])
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_flush_denormal(False)
        torch.use_deterministic_algorithms(False)
    for out, expectation in zip(outputs, right, strict=True):
        assert_same_bits(out, expectation)
    for buffer in buffers:
        buffer.reset()
