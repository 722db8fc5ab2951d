"""`dsec deploy`: installs, starts and upgrades nodes over SSH.

`rollout.py` says what happens to each host, and in which order. It packs a `release.py`, reaches
the host by `ssh.py`, and there runs `on_host.py`, which leaves the node itself to `dsec join`.
"""
