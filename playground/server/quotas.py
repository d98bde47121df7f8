"""Tracks the usage of each limit, for the whole server and for each address."""

from collections import Counter
from typing import Self

from playground.protocol.errors import Busy, TooLarge
from playground.protocol.limits import Limits


class Quotas:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.total: Counter[str] = Counter()
        self._by_address: dict[tuple[str, str], int] = {}

    def reserve(self, address: str, has_open_requests: bool = False, **amounts: int) -> Reservation:
        """Reserve `amounts` for `address`, or raise if one exceeds its limit.

        With `has_open_requests`, existing usage counts double, so that a flood from one connection
        leaves half of each limit for other clients.
        """
        for name, amount in amounts.items():
            self.check_capacity(address, name, amount, has_open_requests=has_open_requests)
        for name, amount in amounts.items():
            self.add_usage(address, name, amount)
        return Reservation(self, address, amounts)

    def check_capacity(
        self,
        address: str,
        name: str,
        amount: int,
        replaced_amount: int = 0,
        has_open_requests: bool = False,
    ) -> None:
        """Raise if replacing the reserved `replaced_amount` with `amount` would exceed a limit."""
        if name == "sessions":  # `SessionStore` enforces the session limit per connection.
            return
        address_usage = self._by_address.get((name, address), 0)
        for limit, used in ((f"client_{name}", address_usage), (name, self.total[name])):
            total = (used - replaced_amount) * (2 if has_open_requests else 1) + amount
            if total > getattr(self._limits, limit):
                self._limits.check(limit, amount, TooLarge)
                self._limits.check(limit, total, Busy)

    def add_usage(self, address: str, name: str, amount: int) -> None:
        self.total[name] += amount
        if used := self._by_address.pop((name, address), 0) + amount:
            self._by_address[name, address] = used


class Reservation:
    """The amounts that one request, connection or session has reserved."""

    def __init__(self, quotas: Quotas, address: str, amounts: dict[str, int]) -> None:
        self._quotas, self._address, self._amounts = quotas, address, amounts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def resize(self, name: str, amount: int) -> None:
        """Reserve `amount` of `name`, or raise if it exceeds a limit. No-op after `release`."""
        if name in self._amounts:
            self._quotas.check_capacity(self._address, name, amount, self._amounts[name])
            self.record_usage(name, amount)

    def increase_amount(self, name: str, increment: int) -> None:
        self.resize(name, self._amounts.get(name, 0) + increment)

    def record_usage(self, name: str, amount: int) -> None:
        """Set the reserved `amount` without a check, for a resource that is already in use."""
        self._quotas.add_usage(self._address, name, amount - self._amounts[name])
        self._amounts[name] = amount

    def release(self) -> None:
        while self._amounts:
            name, amount = self._amounts.popitem()
            self._quotas.add_usage(self._address, name, -amount)
