import torch
from helpers import batches, round_trip


class Captured:
    """A graph of round trips, and a way to replay it on new tokens."""

    def __init__(self, buffers, shape, rng, count, quant=None, trips=1):
        self.buffers, self.quant = buffers, quant
        self.fresh = lambda: [batches(shape, rng, [count] * shape.world_size) for _ in range(trips)]
        self.inputs = [[batch.to("cuda") for batch in everyones] for everyones in self.fresh()]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.outputs = [round_trip(buffers, everyones, quant) for everyones in self.inputs]

    def replay(self):
        """Pairs of an output and the tokens that it came from."""
        data = self.fresh()
        for statics, everyones in zip(self.inputs, data, strict=True):
            for static, tensor in zip(sum(statics, ()), sum(everyones, ()), strict=True):
                static.copy_(tensor)
        self.graph.replay()
        return [
            (out.clone(), everyones[buffer.rank])
            for outputs, everyones in zip(self.outputs, data, strict=True)
            for out, buffer in zip(outputs, self.buffers, strict=True)
        ]
