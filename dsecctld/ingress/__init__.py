"""The ingress: one address for trainers that can reach neither the controller nor the nodes.

It keeps no state and decides nothing, so any number can run. `main.py` is the program, and
`relay.py` passes requests on: by the signed route in their path to a node, else to the controller.
`controllers.py` follows a takeover.
"""
