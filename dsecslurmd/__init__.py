"""The node daemon: admits attempts, runs each in a sandbox, and keeps its outcome until told.

Start at `node.py`, which has one method for each order of the controller, and then `attempt.py`,
the life of one sandbox. `batch.py` and `interactive.py` are its two kinds, and `verdict.py` says
whose doing an end was. `desk/` serves clients' commands and files.
"""
