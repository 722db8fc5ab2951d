"""The files of a sealed sandbox: read-only layers under a writable one.

Start at `stacker.py`, which turns a stack into a root: `composition.py` fits its layers together,
`on_demand.py` has the layer server in `server/` show them, `layer_mounts.py` mounts them, and
`overlay.py` stacks them. Where they can't be mounted, `cache.py` fetches and unpacks them whole.
`host_image.py` makes the built-in image `host` out of the node's own system folders, and
`skeleton.py` the layer that lies over them. `writable_layer.py` makes a snapshot's layer.
`build/` imports images, `erofs/` is a layer's format, and `trees/` works on layers in memory.
"""
