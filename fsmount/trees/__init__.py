"""Layers as trees in memory, and what can be worked out from them without mounting anything.

Start at `model.py`. `stored.py` reads and writes trees in the store, `merge.py` lays one over
another as OverlayFS does, `changes.py` compares them, and `relocate.py` fits one to its image.
"""
