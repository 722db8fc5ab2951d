import pytest


@pytest.fixture
def with_slurms_names():
    """Puts them first on a terminal's PATH, and gives it a home folder beside a folder `work`."""

    def prepare(terminal):
        for name in ("home", "work"):
            terminal.run(["mkdir", name])
        terminal.env["HOME"] = str(terminal.folder / "home")
        terminal.env["PATH"] = (
            f"{terminal.output('dsec slurm-path').strip()}:{terminal.env['PATH']}"
        )
        return terminal

    return prepare
