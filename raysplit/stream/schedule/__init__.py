"""From prepared rows to schedules: how much to read, and which rows each rank trains in which step."""
