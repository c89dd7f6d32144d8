"""Reading users' files, and turning what was read into Python rows."""
