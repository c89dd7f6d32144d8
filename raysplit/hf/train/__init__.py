"""`Trainer`'s own loop, run over a stream."""
