"""The part of EROFS that layers use: no compression, and each file in whole blocks of its own.

`structures.py` has the kernel's on-disk structures, `writer.py` makes an image of a tree, and
`reader.py` a tree of such an image.
"""
