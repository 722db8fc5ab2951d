"""The commands, one file each: parse, call, print.

`entry.py` makes a function into a command, and `display.py` prints. The commands that people type
all day import neither asyncio nor aiohttp, which are slow to load. `drun` and `dexec` do, and
share `relay.py`.
"""
