"""A shard as a trainer's data set."""
