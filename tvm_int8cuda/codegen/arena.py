"""Places in one workspace for tensors, which share bytes if no command has both alive."""


class Arena:
    def __init__(self) -> None:
        self.size, self._taken = 0, list[tuple[int, int, int]]()

    def take(self, size: int, now: int, until: int) -> int:
        """The lowest offset that is free from command `now` to command `until`.

        `now` must not go back. Offsets are aligned as the sizes are.
        """
        self._taken = sorted(each for each in self._taken if each[2] >= now)
        offset = 0
        for start, end, _ in self._taken:
            if offset + size <= start:
                break
            offset = end
        self._taken.append((offset, offset + size, until))
        self.size = max(self.size, offset + size)
        return offset
