"""Alembic runs this file. The migration joins the caller's transaction, so it is all or nothing."""

from alembic import context

if __name__ == "env_py":  # As Alembic names it. A plain import does nothing.
    context.configure(connection=context.config.attributes["connection"])
    context.run_migrations()
