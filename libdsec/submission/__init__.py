"""Turns a script and dsub's flags into a `Submission`, alike for the command and the SDK.

Start at `options.py`, where each flag is declared once, then `build.py`. Directives are read in
`directives.py`, manifests in `manifest/`, the parts of a stack in `stack.py`, and a job's place in
the queue in `scheduling.py`.
"""

from libdsec.submission.build import build_submission
from libdsec.submission.options import SubmitOptions

__all__ = ["SubmitOptions", "build_submission"]
