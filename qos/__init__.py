"""What a sandbox may use.

Start at `limits.py`, which turns an allowance into steps of a plan. `cgroups.py` finds the part
of the cgroup tree that this node may use, on v2 or v1, `pool.py` watches all the sandboxes
there together.
"""
