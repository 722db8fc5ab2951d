"""Grading HumanEval completions as a sealed job. docs/sweeps.md is the guide.

`evaluate.py` submits the job and scores it, and `grader.py` runs in each sandbox. Those two are
all that a copy needs. `demo.py` tries them on the reference solutions and `bad_completions.py`.
"""
