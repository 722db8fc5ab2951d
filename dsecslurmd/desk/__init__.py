"""Serves the calls of `dsec/calls.py` on live sandboxes, with or without the controller.

Start at `server.py`, which takes requests, and `dispatch.py`, which has a line for each call.
`commands.py` makes each command run once, by its key, with the help of `ledger.py`.
"""
