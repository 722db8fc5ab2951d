"""Slurm's commands, for scripts and libraries that call them by name. `dsec slurm-path` has them.

Each command is a file. `reach.py` has what their jobs may touch, and `records.py` tells of tasks
in Slurm's terms. The formats are those of Slurm 22.05.
"""
