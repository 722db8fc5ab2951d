"""The systems that DSec is measured beside. Each gives the seconds that a sweep took it.

Slurm and HyperQueue are programs of their own, which `enclosure` starts afresh for each sample.
"""
