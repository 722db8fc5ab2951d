"""DSec beside its peers, on the same CPUs in the same run. `scripts/bench` starts here.

A module or a folder of this package is one benchmark if it defines `benchmark`, a click command
that returns a `Report`. Nothing else has to know of it. `sweep.py` is the one to copy.
`harness/` has what they share, and `peers/` runs the other systems.
"""
