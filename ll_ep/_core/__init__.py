"""The host's side of the protocol, beneath every interface.

An interface checks its arguments, and hands a request to an `Exchange`. That admits the call,
allocates its result, and has `Kernels` launch the halves. Exchanges of several shapes can share one
`Comm`, which holds the heap and all that must be kept in order on it.
"""
