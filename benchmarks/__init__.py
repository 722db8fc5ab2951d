"""DSec beside its peers, on the same CPUs in the same run. `scripts/bench` starts here.

Each module of this package is one benchmark: it defines `benchmark`, a click command that
returns a `Report`, and nothing else has to know of it. `sweep.py` is the one to copy.
`harness/` has what they share, and `peers/` runs the other systems.
"""
