"""The dashboard: a page that shows what its user's commands would, and changes nothing.

It has a listener of its own. Start at `server.py`; `logins.py` says who is looking. The page is in
`static/`, as plain modules with no build step, and starts at `main.js`.
"""
