"""Pure numpy and Arrow: no processes, no torch, nothing else of the package."""
