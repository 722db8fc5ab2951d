"""The builder: makes layers of archives and registries' images, and archives of layers.

A node runs it as `python -m dsec.fsmount.build`, with the messages of `requests.py`. Start at
`builder.py`. `tars.py` reads archives, `unpack.py` applies one by the OCI rules, `archive.py` and
`pull.py` find an image's layers, `image.py` converts them, and `export.py` goes the other way.
"""
