"""What the benchmarks share: the launch, test hosts, the contenders and the tables."""
