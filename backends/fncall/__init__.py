"""FnCall: short calls that take turns in a container made beforehand, and share nothing.

The container's root is read-only. Calls run as a user of their own, whose processes and files are
taken away after each. Start at `worker.py`.
"""
