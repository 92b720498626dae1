"""The published architectures without their weights, for benchmarks and tests. Speed and memory follow from shapes."""
