"""Grouped GEMMs. `functions` checks a call, and `launch` or `plain` multiplies."""
