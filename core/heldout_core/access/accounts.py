"""API tokens and authentication. A user is the owner name of one or more tokens."""

import hashlib
import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, delete, func, select
from sqlalchemy.orm import Session

from heldout_core.errors import InvalidInput, NotFound, Unauthorized, suggest_choice
from heldout_core.store.database import Database
from heldout_core.store.records import TokenRecord, generate_id

USER_NAME_PATTERN = re.compile(r"\w[\w.@+-]{0,99}")
CREATE_TOKEN_HINT = "`heldout token create NAME --admin` on the service's machine creates one."


@dataclass(frozen=True)
class Caller:
    name: str
    is_admin: bool = False

    def can_access(self, owner: str) -> bool:
        return self.is_admin or owner == self.name


LOCAL_CALLER = Caller("", is_admin=True)
"""The caller of every request to a service that has no tokens."""

_ACTIVE_TOKENS = select(TokenRecord.owner, TokenRecord.is_admin).where(
    TokenRecord.revoked_at.is_(None)
)
_CALLER_BY_TOKEN = _ACTIVE_TOKENS.where(TokenRecord.digest == bindparam("digest"))
_CALLER_BY_COOKIE = _ACTIVE_TOKENS.where(TokenRecord.cookie_digest == bindparam("digest"))
_TOKEN_VERSION = select(
    func.count(TokenRecord.id), func.count(TokenRecord.revoked_at), func.max(TokenRecord.created_at)
)
_ANY_TOKEN = select(TokenRecord.id).limit(1)


def create_tokens(
    database: Database, names: Sequence[str], is_admin: bool = False
) -> dict[str, str]:
    """Create one token per name, atomically. Only the tokens' hashes are stored."""
    for name, count in Counter(names).items():
        if not USER_NAME_PATTERN.fullmatch(name):
            raise InvalidInput(
                f"{name[:100]!r} is not a valid user name. Use up to 100 letters, digits and "
                "_ . @ + -, starting with a letter or digit."
            )
        if count > 1:
            raise InvalidInput(f"The user name '{name}' occurs {count} times. Use unique names.")
    tokens = {name: f"heldout_{secrets.token_hex(24)}" for name in names}
    with database.begin_write_session() as session:
        for name, token in tokens.items():
            digests = {
                "digest": _hash_secret(token),
                "cookie_digest": _hash_secret(derive_cookie(token)),
            }
            session.add(TokenRecord(id=generate_id(), owner=name, is_admin=is_admin, **digests))
    return tokens


def list_tokens(database: Database) -> list[TokenRecord]:
    query = select(TokenRecord).order_by(TokenRecord.owner, TokenRecord.created_at)
    with database.begin_read_session() as session:
        return list(session.scalars(query))


def revoke_tokens(database: Database, token_ids_or_users: Sequence[str]) -> int:
    """Revoke tokens by id, or all tokens of a user by name. Returns the number revoked."""
    with database.begin_write_session() as session:
        tokens = session.scalars(select(TokenRecord)).all()
        valid_names = {name for token in tokens for name in (token.id, token.owner)}
        if unknown_names := [name for name in token_ids_or_users if name not in valid_names]:
            raise NotFound(
                f"There is no user or token id '{unknown_names[0][:20]}', so nothing was revoked. "
                "`heldout token list` shows them."
            )
        requested = set(token_ids_or_users)
        active_tokens = [
            token
            for token in tokens
            if token.revoked_at is None and {token.id, token.owner} & requested
        ]
        for token in active_tokens:
            token.revoked_at = time.time()
    return len(active_tokens)


def delete_all_tokens(database: Database) -> None:
    with database.begin_write_session() as session:
        session.execute(delete(TokenRecord))


def list_users(session: Session) -> list[str]:
    return sorted(session.scalars(select(TokenRecord.owner).distinct()))


def check_users(session: Session, names: Sequence[str], field: str) -> None:
    valid_names = list_users(session)
    if unknown_names := [name for name in names if name not in valid_names]:
        suggestion = (
            suggest_choice(unknown_names[0], valid_names)
            if valid_names
            else "`heldout token create NAME` creates one."
        )
        raise InvalidInput(f"There is no user '{unknown_names[0]}'. {suggestion}", field)


def derive_cookie(token: str) -> str:
    """Derive a read-only credential, since browsers send a cookie to every port of a host."""
    return _hash_secret(f"cookie of {token}")


def derive_csrf_token(token: str) -> str:
    """Derive the secret that lets a cookie write. It cannot be computed from the cookie."""
    return _derive_csrf_token_from_digest(_hash_secret(token))


def is_csrf_token_valid(database: Database, cookie: str, csrf_token: str) -> bool:
    """Whether `cookie` and `csrf_token` derive from the same token."""
    query = select(TokenRecord.digest).filter_by(cookie_digest=_hash_secret(cookie))
    with database.begin_read_session() as session:
        digest = session.scalar(query)
    return digest is not None and secrets.compare_digest(
        _derive_csrf_token_from_digest(digest).encode(), csrf_token.encode()
    )


def has_accounts(database: Database) -> bool:
    with database.begin_read_session() as session:
        return session.scalar(_ANY_TOKEN) is not None


def get_token_version(session: Session) -> tuple[object, ...]:
    """Return a value that changes whenever a token is created, revoked or deleted."""
    return tuple(session.connection().execute(_TOKEN_VERSION).one())


def authenticate(database: Database, token: str | None, cookie: str | None = None) -> Caller:
    """Return the caller for `token` or `cookie`, or LOCAL_CALLER if the service has no tokens."""
    with database.begin_read_session() as session:
        query, secret = (_CALLER_BY_TOKEN, token) if token else (_CALLER_BY_COOKIE, cookie)
        # Bypass the ORM, since this query runs on every request.
        connection = session.connection()
        if secret and (row := connection.execute(query, {"digest": _hash_secret(secret)}).first()):
            return Caller(*row)
        if connection.scalar(_ANY_TOKEN) is None:
            return LOCAL_CALLER
        if connection.scalar(_ACTIVE_TOKENS.limit(1)) is None:
            raise Unauthorized(f"Every token of this service has been revoked. {CREATE_TOKEN_HINT}")
    if token:
        raise Unauthorized("This token is unknown or revoked. Ask the administrator for another.")
    raise Unauthorized(
        "This service needs a token. Send it as 'Authorization: Bearer TOKEN', set HELDOUT_TOKEN "
        "for the client and the command, or press Authorize in Swagger UI."
    )


def _derive_csrf_token_from_digest(token_digest: str) -> str:
    return _hash_secret(f"CSRF token of {token_digest}")


def _hash_secret(secret: str) -> str:
    # Tokens have 192 random bits, so a slow password hash is unnecessary.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
