"""What the controller does by the wall clock: schedules, retention and the store's gc.

Start at `running.py`. The database says what is due, and `clock.py` only wakes whoever looks.
"""
