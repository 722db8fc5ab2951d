"""Starts, stops and examines the cluster in one `DSEC_HOME`.

One file for each verb: `up`, `down`, `status`, `doctor`, `enrol` and `join`. The daemons are only
ever run as programs (`programs.py`), and asked through a `Call` that the caller passes in.
"""
