"""What two sides of DSec share: specs, states, wire messages, errors, config and the store.

Start at `spec.py` (what a job is), then `api.py` (client to daemon) and `link.py` (controller to
node). The daemons and commands are installed below this package, but nothing here imports them.
"""

__version__ = "0.1.0"
