"""Benchmarks, in a folder for each question. Run one from the root: `python -m benchmarks.speed.mixing`."""
