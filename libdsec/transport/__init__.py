"""Carries the routes of `dsec.api` to a daemon.

`endpoint.py` says where a daemon is, `wire.py` what is sent, and `retry.py` when it is sent again.
`blocking.py` does the I/O for the commands, and `asynchronous.py` for the client.
`node.py` carries the calls of `dsec.calls` to a node, over the WebSocket of `websocket.py`.
"""
