"""`gpu-share compose`."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from gpu_share import _devices, _settings
from gpu_share._compose import container, document, files, fit, override, project
from gpu_share._errors import SettingsError
from gpu_share._output import replacing
from gpu_share._sizes import parse_size
from gpu_share._text import read_text

_FILE = click.Path(dir_okay=False, path_type=Path)
_VENDORS = {"nvidia": _devices.NVIDIA, "amd": _devices.AMD}


@click.command("compose", short_help="Give the services of Docker Compose their caps.")
@click.argument("names", nargs=-1, metavar="[SERVICE]...")
@click.option(
    "-f",
    "--file",
    "given",
    type=_FILE,
    multiple=True,
    help="A Compose file. May be repeated.  [default: those that docker compose reads]",
)
@click.option("--marked", is_flag=True, help="Fail unless some service asks for a GPU in the Compose file.")
@click.option(
    "--env-file",
    type=_FILE,
    help="Read the settings from this file.  [default: .env beside the Compose file]",
)
@click.option(
    "--card",
    metavar="SIZE",
    help="Fail if the caps do not fit together on a GPU of this size, such as 24GiB or 8192MiB.",
)
@click.option(
    "--profile",
    "profiles",
    metavar="NAME",
    multiple=True,
    help="A Compose profile that you will start, so that --card counts its services.  [default: COMPOSE_PROFILES]",
)
@click.option(
    "--vendor",
    type=click.Choice(list(_VENDORS)),
    help="Whose GPUs the services get.  [default: this machine's, or else nvidia]",
)
@click.option("-o", "--output", type=_FILE, help="Write the override to this file instead of printing it.")
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def command(
    names: tuple[str, ...],
    given: tuple[Path, ...],
    marked: bool,
    env_file: Path | None,
    card: str | None,
    profiles: tuple[str, ...],
    vendor: str | None,
    output: Path | None,
    force: bool,
) -> None:
    """Write an override file for Docker Compose that gives each SERVICE its caps and the GPU.

    The services also get a shared folder, the ledger, through which their jobs know of each other.

    By default it takes the services that ask for a GPU in the Compose file, or all if none does.

    \b
        gpu-share compose --card 24GiB -o compose.override.yaml
        docker compose up
    """
    if marked and names:
        raise SettingsError(f"--marked chooses the services itself; drop it, or drop {' '.join(names)[:80]}")
    common, env_files = _common_settings(env_file, given)
    values = files.variables(env_files, os.environ)
    chosen = list(given) or _usual_files(values, output)
    inputs, missing = files.with_included(chosen, values)
    found = project.services(inputs, names, values)
    taken = found if names else project.for_gpus(found, must_be_marked=marked)
    services = {service: container.settings_for(service, common) for service in taken}
    every_name = [service.name for service in found]
    by_program = {service: container.overrides_for(service, common, every_name) for service in taken}
    in_force = {
        service: container.in_force(service, settings, by_program[service])
        for service, settings in services.items()
    }
    vendor = _VENDORS[vendor] if vendor else container.local_vendor()
    active = profiles or [name.strip() for name in values.get("COMPOSE_PROFILES", "").split(",")]
    if card is not None:
        fit.check(in_force, _card_size(card), vendor, active, by_program)
    text = override.render(services, vendor, by_program)
    concerns = [
        *override.concerns(in_force, common),
        *_settings.unused_overrides(common),
        card and fit.left_out(services, active),
        *(
            f"the settings come from {common.env_file}, and those in {file} are left out; choose with --env-file"
            for file in env_files
            if common.env_file and not file.samefile(common.env_file) and files.has_settings(file)
        ),
        *(
            f"the services of {name!r} get no cap: it is included, but it is not a local file"
            for name in missing
        ),
    ]
    for concern in filter(None, concerns):
        click.echo(f"gpu-share: warning: {concern}", err=True)
    if sys.stderr and sys.stderr.isatty():
        click.echo(f"gpu-share: {container.ENTRY_POINT_NOTE}", err=True)
    if not marked and (others := [service.name for service in found if service not in services]):
        note = f"these services ask for no GPU, so they are left unchanged: {', '.join(others)}"
        click.echo(f"gpu-share: {note}. To choose the services yourself, name them", err=True)
    if output is None or str(output) == "-":
        click.echo(text.encode(), nl=False)
        return
    _refuse_unfit_name(output, chosen, values)
    _refuse_input_as_output(output, [*inputs, *env_files])
    _write(output, text, force=force)
    if chosen and not (files.is_usual_override(output) or files.is_listed(output, values)):
        click.echo(f"gpu-share: the caps hold when you start with: {_up([*chosen, output])}", err=True)


def _usual_files(values: dict[str, str], output: Path | None) -> list[Path]:
    """What `docker compose` reads when it is given no file, less what we have written."""
    if listed := files.listed(values):
        return [file for file in listed if not (_is_output(file, output) and _is_ours(file))]
    main = files.find()
    overrides = files.usual_overrides(main[0].parent) if main else []
    return main + [file for file in overrides if not _is_ours(file)][:1]


def _refuse_unfit_name(output: Path, chosen: list[Path], values: dict[str, str]) -> None:
    """A usual name promises that Compose reads the file by itself, and that nothing of the user's is lost."""
    if not files.is_usual_override(output):
        return
    why = files.why_unfit(output, chosen, values) if _is_ours(output) else "that is an override of your own"
    if why:
        other = output.with_name("gpu-share.yaml")
        raise SettingsError(
            f"--output {output}: {why}. Use another name, and give it to Compose:\n"
            f"  {_this_command(other)}\n  {_up([*chosen, other])}"
        )


def _this_command(output: Path) -> str:
    """The command that is running, with another output."""
    context = click.get_current_context()
    given, words = context.params | {"output": output}, ["gpu-share", "compose"]
    for parameter in context.command.params:
        value = given.get(parameter.name or "")
        flag = parameter.opts[:1] if isinstance(parameter, click.Option) else []
        for each in filter(None, value if isinstance(value, tuple) else [value]):
            words += flag if each is True else [*flag, str(each)]
    return shlex.join(words)


def _up(chosen: list[Path]) -> str:
    return shlex.join(["docker", "compose", *(word for file in chosen for word in ("-f", str(file))), "up"])


def _common_settings(named: Path | None, given: Sequence[Path]) -> tuple[_settings.Settings, list[Path]]:
    """The settings, and the files of Compose's variables: its own choice, unless the operator names one."""
    is_named = named or os.environ.get(_settings.variable("env_file"))
    usual = [] if is_named else files.usual_env_files(given, os.environ)
    best = next(filter(files.has_settings, usual), usual[0] if usual else None)
    common = _settings.load(program="", env_file=named or best)
    return common, usual or ([common.env_file] if common.env_file else [])


def _is_output(file: Path, output: Path | None) -> bool:
    return output is not None and os.path.realpath(file) == os.path.realpath(output)


def _is_ours(file: Path) -> bool:
    """COMPOSE_FILE must list the override too. A hand-written file stays an input, and so is never replaced."""
    return not file.exists() or override.is_ours(
        read_text(file, limit=document.LARGEST_FILE, what="the override")
    )


def _card_size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise SettingsError(f"--card {text[:80]}: {error}") from None


def _refuse_input_as_output(output: Path, inputs: list[Path]) -> None:
    if os.path.exists(output) and any(os.path.exists(each) and output.samefile(each) for each in inputs):
        raise SettingsError(f"--output {output} is also an input; name another file, such as gpu-share.yaml")


def _write(output: Path, text: str, *, force: bool) -> None:
    try:
        if force and output.is_file():
            with replacing(output) as replacement:  # a full disk must not cost the old file
                replacement.write(text.encode())
        else:
            with output.open("w" if force else "x", encoding="utf-8") as file:
                file.write(text)
    except FileExistsError:
        raise SettingsError(f"--output {output} exists; add --force to replace it") from None
    except OSError as error:
        raise SettingsError(f"cannot write --output {output}: {error.strerror}; name another file") from None
