"""Images, workspaces, toolkits and snapshots: their names, their builds, and what a job pins.

`pinning.py` turns the names in a request into `pins.py`, with `names.py` and `references.py`.
What is not built yet is ordered in `builds.py`, and `building.py` has nodes build it and lets the
tasks go on. `catalog.py` holds the state, and says why `gc.py` is safe. `spaces.py` keeps projects'
names apart, and `storage.py` within their quotas. The other files serve routes.
"""
