"""Remarks on the data, each told once however many rows it applies to."""


class Notes:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, str]] = {}

    def add(self, remark: str, place: str) -> None:
        count, first = self._seen.get(remark, (0, place))
        self._seen[remark] = count + 1, first

    def lines(self) -> list[str]:
        return [
            f"{remark}: {first}" if count == 1 else f"{remark}: {first}, and {count - 1:,} more"
            for remark, (count, first) in self._seen.items()
        ]
