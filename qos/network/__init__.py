"""What a sandbox may reach.

A sandbox with rules gets a link to the node's gateway: a process with a network namespace of its
own, where it answers DNS, runs the proxy for names, and routes what the allow-lists let pass.
The daemon's side is `client.py`. The gateway's starts at `gateway.py`.
"""
