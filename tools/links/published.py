"""Round trips of DeepEP V1's low-latency mode on real clusters, by source, ranks and tokens.

They test the simulation, so it must not read them. Each is a dispatch's time plus a combine's.
"""

NODE_RANKS = 8
DEEP_EP_US: dict[str, dict[int, dict[int, float]]] = {
    # The data of NVIDIA's aiconfigurator: github.com/ai-dynamo/aiconfigurator
    "H100s, by NVIDIA": {
        16: {2: 48.5, 8: 59.8, 32: 101.0, 128: 288.3},
        32: {2: 55.6, 8: 73.8, 32: 140.8, 128: 406.2},
        64: {2: 59.5, 8: 78.0, 32: 158.3, 128: 471.5},
    },
    # docs/legacy.md in github.com/deepseek-ai/DeepEP
    "H800s, by DeepSeek": {
        16: {128: 118 + 195},
        32: {128: 155 + 273},
        64: {128: 173 + 314},
        128: {128: 192 + 369},
        256: {128: 194 + 360},
    },
}
