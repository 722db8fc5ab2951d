"""Nodes that run only while they are needed, as Slurm jobs or by a site's own commands.

`plan.py` says which are needed, with no I/O. `steering.py` acts on that, and `life.py` takes one
node from its start until it has been given back. `slurm.py` and `providers.py` run the commands.
"""
