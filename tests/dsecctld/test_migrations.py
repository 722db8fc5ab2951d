from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, create_mock_engine

from dsec.dsecctld.db import migrations, tables
from dsec.errors import Unsupported


@pytest.fixture
def migrated():
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        migrations.upgrade(connection)
        yield connection
    engine.dispose()


def test_the_migrations_make_the_tables_that_the_models_declare(migrated):
    assert compare_metadata(MigrationContext.configure(migrated), tables.metadata) == []


def test_head_names_the_newest_revision():
    assert ScriptDirectory(Path(migrations.__file__).parent).get_heads() == [migrations.HEAD]


def test_a_database_from_a_newer_release_is_left_alone(migrated):
    migrated.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(Unsupported, match="newer release"):
        migrations.upgrade(migrated)


def test_the_tables_can_be_said_in_postgresql():
    said = []
    engine = create_mock_engine(
        "postgresql://", lambda ddl, *_, **__: said.append(str(ddl.compile(dialect=engine.dialect)))
    )
    tables.metadata.create_all(engine, checkfirst=False)
    assert any("CREATE TABLE jobs" in text and "id BIGSERIAL" in text for text in said)
