"""What the tests, the demo and the benchmarks run on. None of it ships in the package."""
