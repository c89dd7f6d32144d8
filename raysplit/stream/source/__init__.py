"""One source on one rank: rows are pulled from its shard, get their places, are prepared, and wait in a pool."""
