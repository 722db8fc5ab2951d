"""Manifests: one task per row of a file or a list.

Start at `rows.py`. `source.py` opens a file and tells its format; `json_rows.py` and `table.py`
read the formats, and `layout.py` finds a table's separator and header.
"""

from libdsec.submission.manifest.rows import manifest_rows

__all__ = ["manifest_rows"]
