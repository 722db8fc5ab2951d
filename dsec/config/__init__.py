"""`dsec.toml`. Each daemon reads it at start.

Start at `sections.py`, which with `burst.py` declares every setting. `loading.py` reads the file,
`values.py` each value, and `checks.py` what they come to together.
"""

# ruff: noqa: F403
from dsec.config.loading import load_config as load_config
from dsec.config.sections import *
