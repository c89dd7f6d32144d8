"""What becomes of the notes on rows: bad ones may stop the run, and others are warned of or recorded."""
