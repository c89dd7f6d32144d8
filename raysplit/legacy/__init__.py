"""Stored formats before today's. They are converted as they are loaded, so that nothing else knows of them."""
