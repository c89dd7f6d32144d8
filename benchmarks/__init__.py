"""Speed and memory, as ratios to a peer in the same run. docs/performance.md has the method."""
