"""The database: its tables, their migrations, the threads that use it, and the batched writes.

Start at `tables`. `opening.py` chooses between `sqlite.py` and `postgres.py`. Beside those, only
`bulk.py` and `serials.py` say anything in two dialects.
"""
