"""What a sandbox may use.

Start at `limits.py`, which turns an allowance into steps of a plan. `cgroups.py` finds the part
of the cgroup tree that this node may use, on v2 or v1, and `pool.py` watches all the sandboxes
there together. `classes.py` and `siblings.py` keep best-effort sandboxes out of the way of
latency-sensitive ones. `freezer.py` and `reclaim.py` are the kernel's side of a pause.
"""
