"""What a cluster's daemons have logged while one test ran."""

_SHOWN_LINES = 60


class LogWatch:
    def __init__(self, home):
        self._home = home
        self._offsets = {path: path.stat().st_size for path in self._files()}

    def _files(self):
        return sorted([*self._home.logs.glob("*.log"), *self._home.logs.glob("*.stderr")])

    def _news(self):
        for path in self._files():
            if text := path.read_bytes()[self._offsets.get(path, 0) :].decode(errors="replace"):
                yield path, text

    def tails(self):
        return [(path, "\n".join(text.splitlines()[-_SHOWN_LINES:])) for path, text in self._news()]

    def tracebacks(self):
        """The first in each file."""
        return [
            f"{path}:\n" + "\n".join(text[start:].splitlines()[:_SHOWN_LINES])
            for path, text in self._news()
            if (start := text.find("Traceback (most recent call last)")) >= 0
        ]
