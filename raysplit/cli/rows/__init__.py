"""`raysplit rows`: a run's record, looked into."""
