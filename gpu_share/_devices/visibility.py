"""The visibility variables, read as the drivers read them and written for a job. Pure."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from gpu_share._devices.amd import UNNAMED
from gpu_share._devices.card import NVIDIA, Card

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"

# Like strtoul, CUDA reads the digits that an entry begins with.
_CUDA_INDEX = re.compile(r"\+?([0-9]{1,9})(?![0-9])")
_NAME = re.compile(r" *(?:([0-9]{1,18})|((?:GPU|MIG)-[^ \t\n]*))")
_AMD_INDEX = re.compile(r"[0-9]{1,9}")


def cuda_order(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """Whole cards by CUDA's index. NVIDIA does not publish how it finds the fastest, so that is a guess."""
    whole = [card for card in cards if card.numbered and not card.parent]
    if environ.get(ORDER) == "PCI_BUS_ID":
        return whole
    return sorted(whole, key=lambda card: (card.resident_threads or 0, card.capability or ()), reverse=True)


def cuda_selection(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """What CUDA_VISIBLE_DEVICES selects. A card in MIG mode stands for its instances."""
    order = cuda_order(cards, environ)
    text = environ.get(CUDA)
    named = order if text is None else _cuda_list(text, order, cards)
    return [each for card in named for each in [c for c in cards if c.parent == card.uuid] or [card]]


def _cuda_list(text: str, order: Sequence[Card], cards: Sequence[Card]) -> list[Card]:
    entries = [entry.strip() for entry in text.split(",")]
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    chosen: list[Card] = []
    for entry in entries:
        card = _by_uuid(entry, cards) if by_uuid else _by_index(_CUDA_INDEX.match(entry), order)
        if card is None:
            break
        if card in chosen:
            return []
        chosen.append(card)
    return chosen


def rocm_selection(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """What ROCr's variable selects, and then HIP's, or CUDA's in its place, out of that."""
    chosen = [card for card in cards if card.numbered]
    if ROCR in environ:
        chosen = _rocm_list(environ[ROCR], chosen, repeat_ends=True)
    text = environ.get(HIP, environ.get(CUDA))
    return chosen if text is None else _rocm_list(text, chosen, repeat_ends=False)


def _rocm_list(text: str, cards: Sequence[Card], *, repeat_ends: bool) -> list[Card]:
    chosen: list[Card] = []
    for entry in map(str.strip, text.split(",")):
        card = _by_index(_AMD_INDEX.fullmatch(entry), cards) or _by_uuid(entry, cards)
        if card is None or (repeat_ends and card in chosen):
            break
        if card not in chosen:
            chosen.append(card)
    return chosen


def _by_index(match: re.Match[str] | None, cards: Sequence[Card]) -> Card | None:
    return cards[int(match[0])] if match and int(match[0]) < len(cards) else None


def _by_uuid(entry: str, cards: Sequence[Card]) -> Card | None:
    """The one card whose UUID begins so."""
    start = entry.lower()
    if not start.startswith(("gpu-", "mig-")):
        return None
    found = [c for c in cards if c.uuid.lower().startswith(start) or start == (c.alias or "").lower()]
    return found[0] if len(found) == 1 else None


def variables(chosen: Sequence[Card], everything: Sequence[Card]) -> dict[str, str]:
    """Variables under which a job sees `chosen`, all of one vendor, and no other card of the machine."""
    radeons = [card for card in everything if card.vendor != NVIDIA and card.numbered]
    if chosen[0].vendor == NVIDIA:
        hidden = {ROCR: "", HIP: "-1"} if radeons else {}
        return {CUDA: ",".join(card.uuid for card in chosen), **hidden}
    names = (str(radeons.index(card)) if card.uuid.startswith(UNNAMED) else card.uuid for card in chosen)
    # HIP counts within ROCr's result. CUDA's variable agrees with it, unless that must hide cards.
    indices = ",".join(map(str, range(len(chosen))))
    mixed = any(card.vendor == NVIDIA for card in everything)
    return {ROCR: ",".join(names), HIP: indices, CUDA: "" if mixed else indices}


def by_index(chosen: Sequence[Card], cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, str]:
    """Like `variables` for whole NVIDIA cards, by their indices under the order that `environ` sets."""
    order = cuda_order(cards, environ)
    return {CUDA: ",".join(str(order.index(card)) for card in chosen)}


def within(cards: Sequence[str], names: str, asked: str | None) -> str:
    """What CUDA_VISIBLE_DEVICES means in a job that was given `cards` under `names`. core/visible.c is its twin.

    Indices are the job's own names if all of them are; else they count its cards from 0.
    """
    if asked is None:
        return ",".join(cards)
    matches = takewhile(bool, (_NAME.match(entry) for entry in asked.split(",")))
    entries = [int(match[1]) if match[1] else match[2].lower() for match in matches if match]
    given = [int(name) if name.isdigit() else None for name in names.split(",")]
    by_name = all(entry in given for entry in entries if isinstance(entry, int))

    def card(entry: int | str) -> str | None:
        if isinstance(entry, str):
            return next((uuid for uuid in cards if uuid.lower().startswith(entry)), None)
        return next(iter(cards[given.index(entry) if by_name else entry :]), None)

    chosen = list(dict.fromkeys(filter(None, map(card, entries))))
    return ",".join(chosen or cards[:1]) if entries else asked


def nothing(cards: Sequence[Card]) -> dict[str, str]:
    """Variables under which a job sees none of `cards`."""
    return {CUDA: "", **({ROCR: "", HIP: "-1"} if any(card.vendor != NVIDIA for card in cards) else {})}
