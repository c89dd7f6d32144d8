"""`raysplit plan`."""
