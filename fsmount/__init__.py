"""The files of a sealed sandbox: read-only layers under a writable one.

Start at `overlay.py`, which stacks layers into a root. `host_image.py` makes the built-in image
`host` out of the node's own system folders, and `skeleton.py` the layer that lies over them.
"""
