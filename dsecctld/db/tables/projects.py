"""Projects and tokens."""

from sqlalchemy import BigInteger, Double
from sqlmodel import Field, SQLModel


class TokenRow(SQLModel, table=True):
    __tablename__ = "tokens"

    sha256: str = Field(primary_key=True)
    user_name: str
    # The holder's Unix account, if there is one.
    uid: int | None = Field(sa_type=BigInteger)
    # Separated by spaces.
    scopes: str
    comment: str | None
    created_at: float = Field(sa_type=Double)


tokens = SQLModel.metadata.tables["tokens"]
