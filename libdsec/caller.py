"""Points a warning at the user's line, which for `libdsec.sync` is in another thread."""

import warnings
from contextvars import ContextVar
from typing import Any

# A file name, a line and that module's globals. Set while the loop works for a blocking call.
blocked_at: ContextVar[tuple[str, int, dict[str, Any]] | None] = ContextVar("at", default=None)


def warn(message: str, stacklevel: int) -> None:
    """`stacklevel` is as for `warnings.warn`, and serves async callers."""
    if place := blocked_at.get():
        file_name, line, module = place
        registry = module.setdefault("__warningregistry__", {})
        name = module.get("__name__", "<string>")
        warnings.warn_explicit(message, UserWarning, file_name, line, name, registry)
    else:
        warnings.warn(message, stacklevel=stacklevel + 1)
