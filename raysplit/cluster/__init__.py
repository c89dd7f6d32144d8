"""Everything that knows about Ray."""
