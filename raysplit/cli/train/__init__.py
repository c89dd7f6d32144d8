"""`raysplit train`."""
