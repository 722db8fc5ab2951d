"""FnCalls, and the pools of workers that take them. Start at `pools.py`."""
