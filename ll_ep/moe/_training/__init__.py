"""Keeps training tools from taking one rank's experts for a copy of every other rank's.

The root is `tensor.ExpertShard`, through which arithmetic on experts, their gradients and their
optimizers' states passes. `tools` covers what no tensor can see, such as a save on rank 0 alone.
"""
