"""Rollouts that run in the cluster, and outlive their trainer. Start at `trainer.py`.

`worker.py` is the agent loop, `harness/` a toolkit, and `endpoint.py` serves a small model.
"""
