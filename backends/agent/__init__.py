"""The agent and the launcher: one static C program, and the Python that drives it.

`main.c` is the launcher, which clones sandboxes and runs their plans (`plan.c`); `launcher.py`
starts it. `agent.c` is what each clone then becomes; `protocol.py` lists what it can be asked.
"""
