"""The ways to run a sandbox, behind one interface.

Start at `interface.py`. `container/` is the driver for containers, and `agent/` holds the program
that is pid 1 of every sandbox, with the Python that launches it and speaks to it.
"""
