"""Speed and quality, measured. docs/benchmarks.md has the current figures."""
