"""What benchmarks share: `timing` takes samples, and `report` prints them beside their targets.

`cluster` is a private DSec cluster, `usage` reads what its daemons use, and `packages` installs
the peers.
"""
