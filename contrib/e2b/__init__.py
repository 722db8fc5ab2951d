"""A gateway that speaks E2B's protocol: `python -m dsec.contrib.e2b`. Start at `app.py`.

E2B has an API for sandboxes (`sandboxes.py`), and a daemon inside each, for commands
(`processes.py`) and files (`files.py`). Here one server is both.
"""
