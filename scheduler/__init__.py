"""Who runs next, and where. Events go in and decisions come out; there is no I/O and no clock.

`model.py` and `cluster.py` hold the state. Each thing that can happen is one `on_...` function in
`jobs.py`, `attempts.py`, `pauses.py`, `nodes.py` or `projects.py`. After any number of them,
`placement.place` starts what it can. `decisions.py` lists what they return, `invariants.py` what is
always true, and `reasons.py` why a task waits.

Who may start: `dependencies.py`, `accounts.py` (quotas). In which order: `priority.py`,
`fairshare.py`, `lanes.py`. Where: `choosing.py`, `layers.py`, `sharing.py`, `ahead.py`,
`groups.py`. And when there is no room: `claims.py`, `backfill.py`, `preemption.py`, `relief.py`.
"""
