"""The store: where nodes put what is too large for a row, and the controller reads it back.

`keys.py` names the objects, and `folder.py` keeps them in a local or shared folder.
"""
