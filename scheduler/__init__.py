"""Who runs next, and where. Events go in and decisions come out; there is no I/O and no clock.

`model.py` and `cluster.py` hold the state. Each thing that can happen is one `on_...` function in
`jobs.py`, `attempts.py` or `nodes.py`. After any number of them, `placement.place` starts what it
can. `decisions.py` lists what they return, and `invariants.py` what is always true.
`sharing.py` has the rules for tasks that reserve nothing, and `ahead.py` those for short ones.
"""
