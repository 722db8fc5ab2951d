"""FnCall on a node: pools for single calls in `pools.py`, and batch tasks in `batch.py`."""
