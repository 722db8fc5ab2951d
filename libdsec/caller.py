"""Points a warning at the user's line, which for `libdsec.sync` is in another thread."""

import warnings
from contextvars import ContextVar
from types import FrameType

# Set while the background loop works for a blocking call.
blocked_caller: ContextVar[FrameType | None] = ContextVar("blocked_caller", default=None)


def warn(message: str, stacklevel: int) -> None:
    """`stacklevel` is as for `warnings.warn`, and serves async callers."""
    if frame := blocked_caller.get():
        warnings.warn_explicit(
            message,
            UserWarning,
            frame.f_code.co_filename,
            frame.f_lineno,
            frame.f_globals.get("__name__", "<string>"),
            frame.f_globals.setdefault("__warningregistry__", {}),
        )
    else:
        warnings.warn(message, stacklevel=stacklevel + 1)
