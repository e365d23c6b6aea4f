"""Sizes, percents and per-device limits as people write them.

Parsers raise ValueError with the fault and its cure; the caller adds the value's source.
"""

import re
from typing import NamedTuple

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
LARGEST = 1024 * TIB
LONGEST_TEXT = 4096
#: In the source of a limit that was `auto`, this stands before the reason for its figure.
LEARNED = ", which chose "

_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER = r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
# Every framework's import in a job loads this module, so `re` compiles these when they are first needed.
_SIZE = "(?i)" + _NUMBER + r"\s*(?:([kmgt])i?b?|b)"
_PERCENT = _NUMBER + r"\s*%"
_DEVICE = r"(?i)[0-9]{1,3}|(?:GPU|MIG)-[0-9a-f][0-9a-f-]*"


class Amount(NamedTuple):
    """A number of bytes, or a ratio of something whose size is known later. Exactly one is set."""

    bytes: int | None = None
    ratio: float | None = None

    def of(self, total: int) -> int:
        """The bytes that this amount stands for out of `total`."""
        return self.bytes if self.bytes is not None else int((self.ratio or 0) * total)

    def __str__(self) -> str:
        if self.bytes is not None:
            return spell(self.bytes)
        return f"{(self.ratio or 0) * 100:.10f}".rstrip("0").rstrip(".") + "%"


class Limit(NamedTuple):
    """An amount per GPU. A key is a visible index, a UUID or its beginning, or None for every other GPU."""

    entries: tuple[tuple[str | None, Amount], ...]

    @classmethod
    def everywhere(cls, amount: Amount) -> "Limit":
        """The same amount on every GPU."""
        return cls(((None, amount),))

    def amount(self, index: int, uuid: str | None) -> Amount | None:
        """The amount for one GPU: named by UUID, else by index, else the default."""
        for key, amount in self.entries:
            if key and uuid and uuid.lower().startswith(key.lower()) and not key.isdigit():
                return amount
        by_key = dict(self.entries)
        return by_key.get(str(index)) or by_key.get(None)

    def __str__(self) -> str:
        return ",".join(f"{key}={amount}" if key else str(amount) for key, amount in self.entries)


def spell(size: int) -> str:
    """Write a size exactly, so that `parse_size` reads it back."""
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size and size % unit == 0:
            return f"{size // unit}{name}"
    return f"{size}B"


def mib(size: int | None) -> str:
    """Show a size as nvidia-smi does, in MiB. None is "unknown", never 0."""
    return "unknown" if size is None else f"{round(size / MIB):,} MiB"


def parse_size(text: str, *, zero: bool = False) -> int:
    """Read `2GiB`, `2g` or `2048 MB` as bytes; units are powers of 1024. `zero` admits 0."""
    text = _trimmed(text)
    match = re.fullmatch(_SIZE, text)
    if not match:
        if zero and text == "0":
            return 0
        raise ValueError(_advice(text, percent=False))
    from fractions import Fraction

    size = int(Fraction(match[1]) * _UNITS.get((match[2] or "").lower(), 1))
    if size > LARGEST:
        raise ValueError(f"the largest size is {spell(LARGEST)}; write one such as 2GiB")
    if size == 0 and not zero:
        raise ValueError(_advice("0", percent=False))
    return size


def parse_amount(text: str, *, zero: bool = False) -> Amount:
    """Read a size or a percent."""
    text = _trimmed(text)
    if match := re.fullmatch(_PERCENT, text):
        ratio = float(f"{match[1]}e-2")
        if ratio > 0 or zero:
            return Amount(ratio=ratio)
    elif re.fullmatch(_SIZE, text) or (zero and text == "0"):
        return Amount(bytes=parse_size(text, zero=zero))
    raise ValueError(_advice(text, percent=True))


def parse_limit(text: str) -> Limit:
    """Read `2GiB`, `25%`, `0=2GiB,1=25%`, or a default with exceptions: `2GiB,1=4GiB`."""
    text = _trimmed(text)
    if "=" not in text:
        return Limit.everywhere(parse_amount(text))
    entries: dict[str | None, Amount] = {}
    for part in filter(str.strip, text.split(",")):
        device, named, amount = part.rpartition("=")
        key = _device_key(device.strip()) if named else None
        if key in entries:
            which = f"GPU {key}" if key else "the default"
            raise ValueError(f"{which} is given twice; give each once, as in 0=2GiB,1=25%")
        entries[key] = parse_amount(amount)
    return Limit(tuple(entries.items()))


def _device_key(text: str) -> str:
    if not re.fullmatch(_DEVICE, text):
        raise ValueError(f"{text!r} is neither a GPU's index nor its UUID; write 0=2GiB or GPU-8f3a=2GiB")
    return str(int(text)) if text.isdigit() else text[:4].upper() + text[4:].lower()


def _trimmed(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"it is longer than {LONGEST_TEXT:,} characters; write a size such as 2GiB")
    return text.strip()


def _advice(text: str, *, percent: bool) -> str:
    """What is wrong with `text`, and its likely spellings."""
    examples = "2GiB or 25%" if percent else "2GiB or 512MiB"
    if re.fullmatch(r"-.*|[0.]+\s*%?", text):
        return f"it must be above zero; write {examples}"
    if re.fullmatch(_NUMBER, text):
        return f"a bare number is ambiguous; write {' or '.join(_spellings(text, percent=percent))}"
    if re.fullmatch(r"[0-9]+,[0-9]{3}\s*[a-zA-Z]+", text):
        return f"a comma is ambiguous; write {text.replace(',', '')} or {text.replace(',', '.')}"
    dotted = text.replace(",", ".")
    if re.fullmatch(_SIZE, dotted) or (percent and re.fullmatch(_PERCENT, dotted)):
        return f"the decimal sign is a point; write {dotted}"
    if start := re.match(_NUMBER + r"\s*(?:[kmgt]i?b?\b" + ("|%)" if percent else ")"), text, re.IGNORECASE):
        return f"text follows the size; write {start[0]}"
    return f"it is not a size{' or a percent' if percent else ''}; write {examples}"


def _spellings(number: str, *, percent: bool) -> list[str]:
    value = float(number)
    if value >= MIB:
        return [f"{number}B"]
    spellings = [f"{number}GiB"] if value <= 256 else []
    if value >= 64:
        spellings.append(f"{number}MiB")
    if percent and value <= 100:
        spellings.append(f"{value * 100:g}%" if value <= 1 else f"{number}%")
    return spellings
