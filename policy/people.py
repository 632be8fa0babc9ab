"""What a person may do, once the identity provider has vouched for them."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from sluiceway.policy.decisions import matches
from sluiceway.policy.model import People
from sluiceway.policy.registry import Policies


class Person(msgspec.Struct, frozen=True):
    subject: str
    email: str | None
    """Only an address that the provider has verified."""
    groups: frozenset[str]
    has_unlisted_groups: bool = False

    @property
    def hint(self) -> str:
        """For the end of a refusal: what the provider left out that an entry might have matched."""
        no_groups = (
            " The identity provider left the groups out, as Entra ID does for a member of over 200."
            " Have it send only the groups that are assigned to the application."
        )
        no_email = " The identity provider sent no verified email address."
        return no_groups * self.has_unlisted_groups + no_email * (not self.email)

    @property
    def name(self) -> str:
        """In the audit log. Neither form can be taken for `admin_token`."""
        return self.email or f"oidc:{self.subject}"

    def is_among(self, people: People) -> bool:
        if people.email is None:
            return people.group in self.groups
        return self.email is not None and matches((_folded(people.email),), _folded(self.email))


class Rights(NamedTuple):
    approver: bool
    console: bool


def rights_of(person: Person, policies: Policies) -> dict[str, Rights]:
    """By tenant. The entries that match add up."""
    return {
        tenant: Rights(any(each.approver for each in rules), any(each.console for each in rules))
        for tenant, loaded in policies.by_tenant.items()
        if loaded.policy.people and (rules := list(filter(person.is_among, loaded.policy.people)))
    }


def with_named_groups(person: Person, policies: Policies, admins: Iterable[People]) -> Person:
    """Without the groups that no entry names, of which there can be more than a cookie holds."""
    rules = (each for loaded in policies.by_tenant.values() for each in loaded.policy.people)
    named = {each.group for each in (*admins, *rules)}
    return msgspec.structs.replace(person, groups=person.groups & named)


def _folded(email: str) -> str:
    """ASCII only: `str.lower` would turn the Kelvin sign into a `k`, and so one domain into another."""
    return email.encode().lower().decode()
