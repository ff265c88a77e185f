"""What `ll-ep verify`, the benchmarks and the tests check with. No call of a buffer uses it."""
