"""Containers: namespaces, an overlay root, cgroups and seccomp, with no other runtime.

Start at `driver.py`. `recipe.py` writes the plan that makes a sandbox.

The launcher is root, of the host or of a user namespace of its own, and builds each sandbox with
those rights. The sandbox enters its own user namespace last. So root inside owns its files and
processes, but none of its mounts, interfaces or other namespaces.
"""
