"""The node daemon: admits attempts, runs each in a sandbox, and keeps its outcome until told.

Start at `node.py`, which has one method for each order of the controller, and then `attempt.py`,
the life of one sandbox. `batch.py` runs a script in it, and `verdict.py` says how that ended.
"""
