"""The store: layers, uploads, and whatever else is too large for a row.

Start at `interface.py`. `folder.py` and `s3.py` are its drivers, `opening.py` picks one, and
`ownership.py` ties it to a cluster. `keys.py` names the objects. `layers.py` keeps layers as the
chunks of `chunks.py`, and `uploads.py` the archives that clients send. `sweep.py` deletes what
nothing needs, and `claims.py` makes that safe beside builds. docs/store-format.md has the format.
"""
