"""Finding out why a job is stuck, and saying so."""
