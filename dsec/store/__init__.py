"""The store: layers, uploads, and whatever else is too large for a row.

`keys.py` names the objects, and `folder.py` keeps them in a local or shared folder. `layers.py`
keeps layers as the chunks of `chunks.py`, `uploads.py` the archives that clients send, and
`sweep.py` deletes what nothing needs. docs/store-format.md describes the format.
"""
