"""The controller: the API, identity, the database and the links to nodes.

`routes.py` names the file behind each route. A handler feeds an event to the scheduler and hands
its decisions to `journal.py`, which commits them in batches and only then lets anyone hear of them.
`links.py` does the same for what nodes report, and `recovery.py` rebuilds memory at start.
`images/` has all about stacks: names, builds, snapshots and gc.
"""
