"""A rollout behind guard rails, graded in a fresh sandbox from its diff. Start at `grade.py`."""
