"""Multi-turn rollouts with a reward, as an RL trainer runs them. Start at `rollout.py`.

`policies.py` stands in for the model, and `task.py` holds the problem and its grader.
"""
