"""Jobs that are submitted on a schedule."""
