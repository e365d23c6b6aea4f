"""`gpu-share show`: the settings in force, and where each came from."""

import json
import os
import sys
from typing import Any

import click

from gpu_share import _caps, _devices, _settings
from gpu_share._cli import _options
from gpu_share._errors import GpuShareError
from gpu_share._settings import Settings
from gpu_share._sizes import mib


@click.command("show")
@click.option(
    "--program",
    metavar="NAME",
    default="",
    help="Show the settings that this program would get. With --format kubernetes, this is the container's name.",
)
@_options.env_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--format",
    "style",
    type=click.Choice(["env", "docker", "apptainer", "systemd", "kubernetes"]),
    help="Print the settings in a form that passes them to a container or a service: an env file, arguments for docker "
    "or apptainer, a drop-in for systemd, or a patch for Kubernetes.",
)
def command(program: str, env_file: str | None, as_json: bool, style: str | None) -> None:
    """Print the settings, and where each came from.

    A setting is a variable such as GPU_SHARE_MEMORY_LIMIT, in the environment or in a .env file.
    The environment wins over the file.
    """
    if as_json and style:
        raise click.UsageError("--json and --format each choose the output; give one of them")
    program = os.path.basename(program)
    if style:
        _print_for_container(style, program, env_file)
        return
    settings = _settings.load(program=program, env_file=env_file)
    _options.warn_of_unused_overrides(settings)
    shown = {
        "settings": _rows(settings),
        "programs": {
            name: _differences(settings, _settings.load(program=name, env_file=env_file))
            for name in ([] if program else _settings.overridden_programs(settings))
        },
        "gpus": _gpus(settings),
    }
    click.echo(json.dumps(shown, indent=2) if as_json else _as_text(shown))


def _print_for_container(style: str, program: str, env_file: str | None) -> None:
    from gpu_share._compose import container, formats

    try:
        settings = _settings.load(program=program, env_file=env_file)
        _options.warn_of_unused_overrides(settings)
        if concern := formats.misspelt_program(settings, program):
            click.echo(f"gpu-share: warning: {concern}", err=True)
        text = formats.render(settings, style, program).rstrip("\n")  # type: ignore[arg-type]
    except GpuShareError:
        if style in formats.AFTER_AN_ERROR:
            click.echo(formats.AFTER_AN_ERROR[style])
        raise
    if style in ("docker", "apptainer") and sys.stderr and sys.stderr.isatty():
        click.echo(f"gpu-share: {container.ENTRY_POINT_NOTE}", err=True)
    # systemd and kubectl read UTF-8 whatever the locale.
    click.echo(text.encode() if style in ("systemd", "kubernetes") else text)


def _rows(settings: Settings) -> dict[str, dict[str, str | None]]:
    return {
        _settings.variable(field): {
            "value": _settings.spelling(settings, field) or None,
            "source": _settings.source(settings, field),
        }
        for field in Settings.model_fields
    }


def _differences(common: Settings, own: Settings) -> dict[str, dict[str, str | None]]:
    base = _rows(common)
    return {name: row for name, row in _rows(own).items() if row != base[name]}


def _gpus(settings: Settings) -> list[dict[str, Any]]:
    caps = ((index, card, _caps.cap(settings, index, card)) for index, card in enumerate(_devices.visible()))
    return [
        {
            "device": index,
            "uuid": card.uuid,
            "name": card.name,
            "total": card.total,
            "cap": cap.size if cap else None,
            "overhead": cap.overhead if cap else None,
        }
        for index, card, cap in caps
    ]


def _as_text(shown: dict[str, Any]) -> str:
    lines = _table(shown["settings"])
    for program, rows in shown["programs"].items():
        lines += [
            "",
            f"For {program}:",
            *(
                _table(rows)
                or ["nothing differs: a variable in the environment wins over its overrides in the file"]
            ),
        ]
    lines.append("")
    for gpu in shown["gpus"]:
        cap = f"cap {mib(gpu['cap'])}" if gpu["cap"] else "no cap"
        if gpu["cap"] and gpu["overhead"]:
            cap += (
                f"; before a program has started, its overhead is taken to be {mib(gpu['overhead'])} of that"
            )
        lines.append(f"GPU {gpu['device']} ({gpu['name']}, {mib(gpu['total'])}): {cap}")
    return "\n".join(lines if shown["gpus"] else [*lines, "No GPU is visible."])


def _table(rows: dict[str, dict[str, str | None]]) -> list[str]:
    values = {name: row["value"] or "-" for name, row in rows.items()}
    width = max(map(len, values.values()), default=0)
    return [f"{name:<28} {values[name]:<{width}}  {row['source']}" for name, row in rows.items()]
