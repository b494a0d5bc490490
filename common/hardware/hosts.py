"""The processes that train together. Usually there is just this one."""


class Hosts:
    """A single host. `cluster.Cluster` implements the same methods for several hosts."""

    index = 0
    count = 1

    @property
    def is_chief(self) -> bool:
        """Only the chief writes the run folder."""
        return self.index == 0

    def gather(self, value: int) -> list[int]:
        """Every host's value. All hosts must call this together."""
        return [value]

    def from_host(self, index: int, data: bytes) -> bytes:
        """One host's data. All hosts must call this together."""
        return data

    def from_chief(self, data: bytes) -> bytes:
        return self.from_host(0, data)

    def from_all(self, data: bytes) -> list[bytes]:
        return [self.from_host(index, data) for index in range(self.count)]

    def check(self) -> None:
        """Raises a UserError that names a lost peer, if there is one."""

    def close(self) -> None:
        """Waits until every host has finished."""
