"""The exchange suite: every figure of a round trip, for one number of tokens."""

import importlib
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..._abi.shape import Shape
from ..._buffer import Buffer
from ..._errors import Error
from ..._testing import checks
from ..._testing.clock import delay
from ...compat import deep_ep
from .. import options
from ..job import Job
from ..output import announce
from ..setting import setting_of
from ..workload import Tokens
from . import baseline, elastic, flashinfer, mirror, network, pcie, peers, report
from .model import Calling, ModelClock, ModelTrips, both_halves, each_half, whole
from .timing import (
    Clock,
    ColdClock,
    GraphClock,
    HostClock,
    Step,
    microseconds_per_byte,
    percentiles,
)
from .trips import RoundTrip, Streams
from .volume import Volume

Times = dict[str, dict[str, float]]
_ARRANGEMENTS: dict[str, dict[str, Any]] = {
    "model": {"shares_kernels": False},
    "pcie": {"shares_kernels": False, "memory_of": pcie.memory_of},
}


def measure(job: Job, shape: Shape, batches: list[Tokens]) -> tuple[dict[str, Any], ...]:
    measurement = Measurement(job, shape, batches)
    if job.args.method in report.MIRROR_METHODS:
        arranged = mirror.buffers(job, shape)
    else:
        arranged = job.buffers(shape, **_ARRANGEMENTS.get(job.args.method, {}))
    with arranged as buffers:
        setting = setting_of(job, job.args.workload.shape, buffers)
        result = measurement.library(buffers)
    setting["baseline"], result["us"]["baseline"] = measurement.baseline()
    result["us"] |= measurement.peers()
    if job.args.shim:
        result["us"]["shim"] = measurement.elastic_shim() if job.args.batch else measurement.shim()
    return setting, result


class Measurement:
    def __init__(self, job: Job, shape: Shape, batches: list[Tokens]) -> None:
        self.job, self.args, self.shape, self.batches = job, job.args, shape, batches
        self.recipe, self.on_gpu = job.args.recipe, job.device.type == "cuda"
        self.own_tokens = batches[job.group.rank].to(job.device)
        self.bound = self.args.bound or len(self.own_tokens.x)  # a batch in a graph needs one
        self.counts = (self.args.iterations, self.args.repeats, job.group.barrier)
        concurrent = self.args.method == "concurrent"
        self.streams: Streams = [torch.cuda.Stream() for _ in batches] if concurrent else []
        self.divisor = shape.world_size if self.args.method == "phased" else 1

    def _clock(self, streams: Streams = ()) -> GraphClock | HostClock:
        return GraphClock(*self.counts, streams) if self.on_gpu else HostClock(*self.counts)

    def _trip_clock(self) -> Clock:
        clock = self._clock(self.streams)
        return ColdClock(clock, self.job.device) if self.args.cold else clock

    def _model_clock(self, buffer: Buffer) -> ModelClock:
        return ModelClock(buffer, self.own_tokens.x, self.args.iterations, self.args.repeats)

    def _percentiles(self, samples: Sequence[float], divisor: int = 1) -> dict[str, float]:
        return percentiles(self.job.group, samples, divisor)

    def _require_right(self, faults: list[str]) -> None:
        if fault := self.job.first_fault(faults):
            raise Error(f"results are wrong, so nothing is reported: {fault}")

    def library(self, buffers: Sequence[Buffer]) -> dict[str, Any]:
        method = options.dispatch(self.args, self.bound)
        batches = self.batches
        if self.args.method in report.MIRROR_METHODS:
            batches = mirror.images_of(batches[0], self.shape)
        right, faults = checks.checked_round_trip(
            buffers, batches, self.recipe, checks.identity, dispatch=method
        )
        self._require_right(faults)
        volume = Volume(self.shape, [batch.topk_idx for batch in batches], self.recipe)
        result: dict[str, Any] = {"heap_bytes": buffers[0].nbytes}
        result |= {"wire_bytes": volume.wire_bytes(), **self._counted(buffers)}
        if self.args.method in report.ONE_RANK_METHODS:
            result |= self._one_rank(buffers)
        else:
            result["us"] = self._all_ranks(buffers, method, right, volume)
        return result | {"floor_us": self._floor(buffers[0], volume.memory_bytes())}

    def _one_rank(self, buffers: Sequence[Buffer]) -> dict[str, Any]:
        trips = ModelTrips(self._model_clock(buffers[0]), buffers, self.batches, self.recipe)
        over_pcie = self.args.method == "pcie"

        def timed(calling: Calling) -> np.ndarray:
            parts = trips.samples(calling)
            self._require_right(trips.faults())
            return parts

        parts = timed(each_half if over_pcie else whole)
        dispatch, combine = (steps.sum(0) for steps in np.split(parts, 2))
        samples = {"round_trip": dispatch + combine, "dispatch": dispatch, "combine": combine}
        if over_pcie:
            samples.update(zip(report.HALVES, parts, strict=True))
        if self.args.method in report.MIRROR_METHODS:
            samples["in_halves"] = timed(both_halves).sum(0)
        times = {"us": {name: self._percentiles(values) for name, values in samples.items()}}
        return times | {"link": self._link(trips)} if over_pcie else times

    def _link(self, trips: ModelTrips) -> dict[str, Any]:
        """What rank 0 sends over PCIe in a call, as a mean over the iterations."""
        sent = [
            Volume(self.shape, [batch.topk_idx for batch in batches], self.recipe).sent_bytes()
            for batches in trips.token_sets
        ]
        sent = [sent[i % len(sent)] for i in range(self.args.iterations)]
        means = {f"{kind}_bytes": int(np.mean([s[kind][0] for s in sent])) for kind in sent[0]}
        return means | {"copy_bytes_per_us": round(pcie.copy_bytes_per_us(self.job.device))}

    def _all_ranks(
        self,
        buffers: Sequence[Buffer],
        method: checks.Dispatch,
        right: Sequence[torch.Tensor],
        volume: Volume,
    ) -> Times:
        trip, clock = RoundTrip(buffers, self.batches, self.recipe, method), self._trip_clock()
        calls: list[Sequence[Step]] = [trip.dispatch, trip.combine]
        host = HostClock(*self.counts).each(trip.whole_calls()) if self.on_gpu else []
        buffers[0].check()

        def total(*calls: Sequence[Step]) -> list[float]:
            trip.received = trip.first_received  # frees the last results, which may fill a GPU
            return clock.total(*calls)

        trip.streams = self.streams
        samples = {"round_trip": total(*calls)}
        self._require_unchanged(trip, right)
        if self.args.free_puts or self.args.overlap:
            with network.free_puts(buffers):
                samples["free_puts"] = total(*calls)
            self._require_unchanged(trip, right)
        if not (self.streams or self.args.batch):
            samples.update(zip(report.HALVES, clock.each(*calls), strict=True))
        if not self.recipe.combine_input:  # a result in place needs both calls
            samples |= {"dispatch": total(trip.dispatch), "combine": total(trip.combine)}

        times = {name: self._percentiles(values, self.divisor) for name, values in samples.items()}
        for kind, values in zip(("dispatch", "combine"), host, strict=False):
            times[f"host_{kind}"] = self._percentiles(values, len(buffers))
        if self.args.overlap:
            wire_us = times["round_trip"]["p50"] - times["free_puts"]["p50"]
            overlap = network.overlap(self.job, trip, self._clock(), wire_us, volume)
            times |= {name: self._percentiles(values) for name, values in overlap.items()}
            self._require_unchanged(trip, right)
        return times

    def _counted(self, buffers: Sequence[Buffer]) -> dict[str, dict[str, float]]:
        """What the kernels have handed to the network, as a mean over the ranks."""
        own = [[*b._comm.region("traffic").tolist()[:2], *astuple(b.traffic())] for b in buffers]
        means = np.concatenate(self.job.group.all_gather(own)).mean(0).reshape(2, 2).tolist()
        return {
            name: {"messages": round(messages, 2), "bytes": round(nbytes)}
            for name, (messages, nbytes) in zip(("puts", "traffic"), means, strict=True)
        }

    def _require_unchanged(self, trip: RoundTrip, right: Sequence[torch.Tensor]) -> None:
        faults = []
        for buffer, out, expected in zip(trip.buffers, trip.outputs, right, strict=True):
            buffer.check()
            if checks.differences(out.cpu(), expected).any():
                faults.append(f"the timed round trips changed the output of rank {buffer.rank}")
        self._require_right(faults)

    def _floor(self, buffer: Buffer, moved: int) -> float:
        """The time to copy as many bytes, or to launch four empty kernels if that is longer."""
        zero = torch.zeros(1, dtype=torch.int32, device=buffer.device)
        launches = [lambda: delay(buffer, zero)] * 4
        sharing = self.shape.world_size if self.streams else 1
        copying = sharing * moved * microseconds_per_byte(buffer.device)
        return round(max(copying, min(self._clock().total(launches))), 2)

    def baseline(self) -> tuple[str, dict[str, float]]:
        parts = (self.shape, self.own_tokens, self.recipe.quant)
        if self.job.communicator is None:
            alone = baseline.OneRank(*parts)
            alone.round_trip()  # loads its kernels before the capture
            return alone.name, self._percentiles(self._clock().total([alone.round_trip]))
        exchange = baseline.AllToAll(self.job, *parts)
        clock = HostClock(1, self.args.repeats, self.job.group.barrier)
        if self.on_gpu:
            clock.settle = torch.cuda.synchronize
        return exchange.name, self._percentiles(clock.total([exchange.round_trip]))

    def _time_peer(
        self, peer: flashinfer.AllRanks | peers.DeepEP | elastic.ElasticTrip
    ) -> dict[str, float]:
        return self._percentiles(
            self._trip_clock().total([peer.dispatch], [peer.combine]), self.divisor
        )

    def _flashinfer(self) -> dict[str, float]:
        if self.args.method not in ("mirror", "phased", "solo", "concurrent"):
            raise peers.Unsuitable("it is timed with --method mirror, phased, solo or concurrent")
        parts = (self.shape, [tokens.to(self.job.device) for tokens in self.batches])
        if self.args.method != "mirror":
            return self._time_peer(flashinfer.AllRanks(*parts, self.recipe.quant, self.streams))
        with mirror.buffers(self.job, self.shape) as (buffer,):
            clock = self._model_clock(buffer)
            return self._percentiles(flashinfer.in_lock_step(clock, *parts, self.recipe.quant))

    def _time_deep_ep(self, buffers: Sequence[Any]) -> dict[str, float]:
        batches = [self.batches[buffer.rank].to(self.job.device) for buffer in buffers]
        try:
            parts = (buffers, self.shape, batches, self.recipe.quant, self.streams)
            return self._time_peer(peers.DeepEP(*parts))
        finally:
            for buffer in buffers:
                buffer.destroy()

    def _deep_ep(self) -> dict[str, float]:
        if not self.job.has_own_gpu():
            raise peers.Unsuitable("it needs --method processes and a GPU for each rank")
        interface = importlib.import_module("deep_ep").Buffer
        return self._time_deep_ep([peers.DeepEP.join(interface, dist.group.WORLD, self.shape)])

    def shim(self) -> dict[str, float]:
        job, shape, interface = self.job, self.shape, deep_ep.Buffer
        comm = {"device": job.device, "transport": job.args.transport, "timeout": job.args.timeout}
        if job.communicator is not None:
            comm["allow_nvlink_for_low_latency_mode"] = not job.args.unmapped
            buffers = [peers.DeepEP.join(interface, job.communicator, shape, **comm)]
        else:
            nbytes = peers.DeepEP.heap_bytes(interface, shape)
            buffers = interface._local(shape.world_size, nbytes, unmapped=job.args.unmapped, **comm)
        return self._time_deep_ep(buffers)

    def elastic_shim(self) -> dict[str, float]:
        buffers = elastic.buffers_for(self.job, self.shape, self.bound)
        batches = [self.batches[buffer.rank_idx].to(self.job.device) for buffer in buffers]
        try:
            return self._time_peer(elastic.ElasticTrip(buffers, self.shape, batches, self.recipe))
        finally:
            for buffer in buffers:
                buffer.destroy()

    def peers(self) -> Times:
        times = {}
        for module, time in (("flashinfer", self._flashinfer), ("deep_ep", self._deep_ep)):
            if (
                self.on_gpu
                and not self.args.batch
                and all(self.job.group.all_gather(peers.installed(module)))
            ):
                try:
                    times[module] = time()
                except Exception as error:  # its own limits must not cost the other figures
                    announce(f"{module} is left out: {error}")
        return times
