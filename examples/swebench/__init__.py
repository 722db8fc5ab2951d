"""An evaluation in SWE-bench's shape, on layers. Start at `evaluate.py`.

`instances.py` makes the repositories, `policies.py` stands in for the model, and `grade.py` runs
inside each grading sandbox.
"""
