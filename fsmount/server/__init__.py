"""The layer server: a process that shows each layer as one FUSE file, and fetches what is read.

Start at `server.py`. Its other half, `backends/agent/layers.c`, answers every read that the cache
can, and `fuse.py` receives the rest. `layer.py` is one layer and how it has been read, `fetcher.py`
gets chunks from the store into `chunk_cache.py`, and `readers.py` says whose a read is. The node
speaks to it in `messages.py`, from `fsmount/on_demand.py`.
"""
