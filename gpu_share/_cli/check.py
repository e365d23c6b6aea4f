"""`gpu-share check`: prove that the cap holds on this machine."""

import json
import os
from dataclasses import asdict

import click

from gpu_share import _caps, _check, _devices, _settings
from gpu_share._check import CheckResult, facts, fillers, pythons
from gpu_share._errors import GpuShareError
from gpu_share._settings import Given, Settings
from gpu_share._sizes import mib


@click.command("check")
@click.option(
    "--memory",
    metavar="SIZE",
    default="",
    help="The cap to test, such as 2GiB.  [default: GPU_SHARE_MEMORY_LIMIT]",
)
@click.option("--program", metavar="NAME", default="", help="Test the settings that this program would get.")
@click.option(
    "--framework",
    "frameworks",
    multiple=True,
    type=click.Choice(list(fillers.ALL)),
    help="Test only this framework. `driver` tests plain CUDA calls, which any program may make. May be repeated.",
)
@click.option(
    "--python",
    metavar="PATH",
    help="Test the frameworks that are installed for this Python.  [default: gpu-share's own, then the one on PATH]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    memory: str, program: str, frameworks: tuple[str, ...], python: str | None, as_json: bool
) -> None:
    """Test that a cap holds on this machine.

    With each installed framework, this allocates GPU memory until it is refused, and prints what the GPU then showed.
    It ends with the versions and driver facts that a bug report needs.
    The exit status is 1 if the cap did not hold, or if nothing could be checked.
    """
    flags = {"memory_limit": Given(memory, "--memory")}
    settings = _settings.load(program=program, flags=flags)
    if settings.memory_request:  # the probe fills its whole cap, and waits for nobody
        flags["reserve"] = Given("false", "gpu-share check")
        settings = _settings.load(program=program, flags=flags)
    _refuse_what_cannot_be_checked(settings)
    results: list[CheckResult] = []
    interpreters = pythons.candidates(python)
    having = {name: each.executable for each in reversed(interpreters) for name in each.frameworks}
    for name in frameworks or [name for name in fillers.ALL if name == fillers.DRIVER or name in having]:
        for result in _check.check(settings, name, having.get(name, interpreters[0].executable)):
            results.append(result)
            if not as_json:
                click.echo(_line(result))
    verdicts = {result.verdict for result in results}
    held = "held" in verdicts and "exceeded" not in verdicts
    found = facts.gather(settings, [folder for each in interpreters for folder in each.path])
    if as_json:
        whole = {"held": held, "results": [asdict(result) for result in results], "facts": asdict(found)}
        click.echo(json.dumps(whole, indent=2))
    else:
        guards = {(result.guard, result.guard_detail): None for result in results if result.guard_detail}
        for active, detail in guards:
            click.echo(f"guard: {'on' if active else 'off'}: {detail}")
        failure = "The cap did NOT hold." if "exceeded" in verdicts else "Nothing could be checked."
        click.echo(_success(results) if held else failure)
        click.echo("\n  ".join(["\nFor a bug report:", *found.lines()]))
    raise SystemExit(0 if held else 1)


def _refuse_what_cannot_be_checked(settings: Settings) -> None:
    if not _caps.limits(settings):
        raise GpuShareError(
            "nothing to check: no cap is set; give --memory 2GiB, or set GPU_SHARE_MEMORY_LIMIT"
        )
    if settings.unified_memory:
        raise GpuShareError(
            f"nothing was checked: with {_settings.describe(settings, 'unified_memory')}, filling the cap would "
            "page the card out under its other users; check with GPU_SHARE_UNIFIED_MEMORY=false and a lower cap"
        )
    if _devices.order_is_certain(os.environ):
        for index, card in enumerate(_devices.visible()):
            _caps.cap(settings, index, card)


def _success(results: list[CheckResult]) -> str:
    """Claims nothing for what could not be checked."""
    left_out = ", ".join(dict.fromkeys(_subject(each) for each in results if each.verdict == "not checked"))
    return f"The cap holds where it was checked. Not checked: {left_out}." if left_out else "The cap holds."


def _subject(result: CheckResult) -> str:
    return result.framework + ("" if result.device is None else f" on GPU {result.device}")


def _line(result: CheckResult) -> str:
    cap = f" (cap {mib(result.cap)})" if result.cap else ""
    return f"{_subject(result)}{cap}: {result.verdict}: {result.detail}"
