"""What benchmarks share: `timing` takes samples, and `report` prints them beside their targets.

`cluster` is a private DSec cluster and `sandboxes` its interactive tasks. `usage` reads what a
process uses and `host` what the machine does. `packages` installs the peers.
"""
