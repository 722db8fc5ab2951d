"""Inspect AI's sandbox "dsec". Start at `provider.py`, which Inspect loads by its entry point."""
