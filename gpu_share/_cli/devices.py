"""`gpu-share devices`: the machine's GPUs, and which of them a job may use."""

import json
from typing import Any

import click

from gpu_share import _devices, _ledger, _settings
from gpu_share._cli import _options
from gpu_share._cli._card_filters import card_filters
from gpu_share._cli._tables import megabytes, table
from gpu_share._devices.filters import Filter
from gpu_share._ledger.overview import overview
from gpu_share._log import log


@click.command("devices")
@card_filters
@click.option(
    "--all", "show_all", is_flag=True, help="Also list the GPUs that are hidden or filtered out, and say why."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@_options.env_file
def command(only: Filter, show_all: bool, as_json: bool, env_file: str | None) -> None:
    """List the GPUs, and how much room each has.

    Room is the memory that is neither in use nor reserved for a job. The GPUs have the numbers that a program
    started here would give them.
    """
    rows = _rows(only, env_file)
    listed = [row for row, is_shown in rows if is_shown or show_all]
    if failure := _devices.failure():
        log.warning("NVIDIA cards cannot be listed: %s", failure)
    if as_json:
        click.echo(json.dumps({"devices": listed}, indent=2))
        return
    if listed:
        _print(listed)
    else:
        click.echo("No GPU.")
    if len(rows) > len(listed):
        click.echo(f"{len(rows) - len(listed)} hidden or filtered out; --all says why.")
    if not _devices.order_is_certain():
        click.echo(
            "These GPUs are of different models, so CUDA may number them in another order. "
            "To get this one, set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )


def _rows(only: Filter, env_file: str | None) -> list[tuple[dict[str, Any], bool]]:
    """Each card, and whether it is listed without --all: a broken card is, a hidden one is not."""
    selected, obstacles = _devices.selected(), _devices.obstacles()
    cards = list(dict.fromkeys([*selected, *_devices.everything()]))
    try:
        entries, known = _ledger.Ledger(_settings.load(env_file=env_file).state_dir).entries(), True
    except _ledger.LedgerError as error:
        log.warning("reservations are unknown: %s", error)
        entries, known = [], False
    rows = []
    for card, state in zip(cards, overview(cards, entries)[0], strict=True):
        numbering = _devices.visible(vendor=card.vendor)
        reason = obstacles.get(card) or only.objection(card)
        row = {
            "index": numbering.index(card) if card in numbering else None,
            "uuid": card.uuid,
            "vendor": card.vendor,
            "name": card.name,
            "architecture": card.architecture,
            "total": state.total,
            "used": state.used,
            "reserved": state.reserved if known else None,
            "room": state.room if known and not card.problem else None,
            "usable": reason is None,
            "reason": reason,
        }
        rows.append((row, bool(card in selected or card.problem) and not only.objection(card)))
    return rows


def _print(rows: list[dict[str, Any]]) -> None:
    sizes = ("total", "used", "reserved", "room")
    cells = [
        [
            "-" if row["index"] is None else str(row["index"]),
            row["name"],
            row["uuid"],
            row["architecture"] or "unknown",
            *(megabytes(row[size]) for size in sizes),
        ]
        for row in rows
    ]
    click.echo(table(["GPU>", "Name", "UUID", "Arch", "Total MiB>", "Used>", "Reserved>", "Room>"], cells))
    for row in rows:
        if row["reason"]:
            click.echo(f"{row['uuid']} is unusable: {row['reason']}")
