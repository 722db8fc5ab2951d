"""The commands, one file each, by their names: parse, call, print.

All share `entry.py`, which makes a function into a command, `selection.py` (flags), `asking.py`
(calls) and `display.py`. The other files are parts of these commands:

    dsub          submit_flags, waiting, progress
    drun, dexec   foreground, relay, streams, terminal
    dq            queue_format
    dacct         columns, summary
    dcp           copying, collected, archive
    dctl          details, updating, guarding, schedules
    dimage, dsnap names
    dproject      tokens
    dsec          enrolling, deploying, keeping, vm, worker, dashboard, slurm_path,
                  completion, candidates

The commands that people type all day import neither asyncio nor aiohttp, which are slow to load.
"""
