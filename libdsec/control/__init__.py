"""What a client asks the controller about sandboxes, merged so that a burst is a few requests.

Start at `creation.py`. It waits through `readiness.py`, and looks up and stops through `tasks.py`.
"""
