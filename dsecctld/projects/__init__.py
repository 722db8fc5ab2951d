"""Projects: who may use the cluster, for how much, and whose jobs each caller may touch.

`tree.py` holds the projects and says what a caller may do in each; `view.py` says the same of jobs.
`stored.py` loads them, and `scheduling.py` tells the scheduler. The other files serve routes.
"""
