"""Ranks users as Slurm's Fair Tree does.

Among siblings, the one that has used the least for its shares comes first, with all below it.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from dsec.scheduler.accounts import Account, Accounts

# What is placed counts as if it had already run this long. Without that, whoever led at the start
# of a pass would get all the room that is free.
_LOOKAHEAD_S = 60


def rank_users(accounts: Accounts, weight: int, now: float) -> int:
    """Give points to each user who has a job, and return how many those are."""

    def level(account: Account) -> float:
        usage_cpu_s = accounts.usage_cpu_s(account, now) + account.charge / 1000 * _LOOKAHEAD_S
        return usage_cpu_s / account.terms.shares if account.terms.shares else float("inf")

    def ties(siblings: list[Account]) -> Iterator[list[Account]]:
        levels = [(level(account) if len(siblings) > 1 else 0, account) for account in siblings]
        for _, group in groupby(sorted(levels, key=itemgetter(0)), itemgetter(0)):
            tied = [account for _, account in group]
            yield [account for account in tied if account.user is not None]
            if children := [child for account in tied for child in account.active]:
                yield from ties(children)

    ranking = list(ties(list(accounts.root.active)))
    remaining = user_count = sum(map(len, ranking))
    for users in ranking:
        for user in users:
            user.fair_share = weight * remaining // user_count
        remaining -= len(users)
    return user_count
