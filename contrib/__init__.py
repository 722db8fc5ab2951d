"""Adapters to other tools, and deployment files. Nothing in the core imports this package."""
