"""What a stack needs from the caller's machine: local folders, and logins to registries.

Start at `sending.py`. A folder becomes a tar in `folder_tar.py`, whose digest `digests.py`
remembers, and `uploads.py` sends what the cluster lacks. All of it blocks; `threaded.py` runs it
for the async client. Until it is sent, a folder is its absolute path, which no name can be.
"""
