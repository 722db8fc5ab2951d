"""Image registries, as the OCI distribution specification and Docker have them.

`reference.py` parses names such as `python:3.12`, and `credentials.py` reads a user's Docker
logins; neither imports aiohttp. `client.py` resolves a reference and downloads, over the requests
of `endpoint.py`. `manifests.py` has the JSON documents of an image.
"""
