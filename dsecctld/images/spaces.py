"""Where names are kept: one set for each project, but in `default` one for each user."""

from typing import NamedTuple, Self

from sqlalchemy import ColumnElement, Table, bindparam

from dsec.dsecctld.db.database import AnyRow
from dsec.spec import DEFAULT_PROJECT


class Space(NamedTuple):
    """A user at work in a project."""

    project: str
    user: str
    # The names that it gives are for the whole cluster: those of `default` that have no owner.
    public: bool = False

    @classmethod
    def of_row(cls, row: AnyRow) -> Self:
        """Where a row of `names` or `imports` lies."""
        return cls(row.project, row.user_name, row.project == DEFAULT_PROJECT and not row.owner)

    @property
    def key(self) -> dict[str, str]:
        """With a name, the key of its row."""
        private = self.project == DEFAULT_PROJECT and not self.public
        return {"project": self.project, "owner": self.user if private else ""}


def usable(table: Table) -> ColumnElement[bool]:
    """A space's own rows, and the public ones. Its `key` gives the parameters."""
    own = (table.c.project == bindparam("project")) & (table.c.owner == bindparam("owner"))
    return own | ((table.c.project == DEFAULT_PROJECT) & (table.c.owner == ""))
