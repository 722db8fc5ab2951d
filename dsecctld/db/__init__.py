"""The database: its tables, their migrations, the threads that use it, and the batched writes.

Start at `tables.py`. Only `database.py` knows that the engine is SQLite.
"""
