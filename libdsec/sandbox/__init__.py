"""A live sandbox, as its client sees it. Start at `sandbox.py`.

Every call goes through `channel.py`, which gets it to the node once, or says why it can't.
"""
