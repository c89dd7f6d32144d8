"""From the rows of users' files to TRL's examples."""
