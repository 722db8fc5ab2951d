"""An hour of mixed load with restarts: is any result lost, and does anything grow?

`run.py` paces the rounds. Their work is in `batch.py`, `interactive.py`, `calls.py` and
`snapshots.py`, and is checked by `tally.py`. `gauges.py` takes the samples, and `verdict.py`
judges them.
"""

from benchmarks.soak.run import benchmark

__all__ = ["benchmark"]
