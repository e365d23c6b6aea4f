"""The settings as a drop-in for a systemd service. Pure."""

from gpu_share._compose import container
from gpu_share._ledger.folder import DEFAULT
from gpu_share._settings import Settings

_HEADER = (
    "# Written by `gpu-share show --format systemd`, for /etc/systemd/system/NAME.service.d/gpu-share.conf."
)


def drop_in(settings: Settings) -> str:
    """A `[Service]` section that holds whatever the unit's own sandbox, short of hiding the GPU."""
    container.refuse(settings, "", "a unit")
    ledger = str(settings.state_dir or DEFAULT)
    variables = container.variables(settings)
    lines = [
        _HEADER,
        "[Service]",
        *(f"Environment={_word(f'{name}={text}')}" for name, text in variables.items()),
    ]
    if settings.host_memory_limit:
        lines += [f"MemoryMax={settings.host_memory_limit}", "MemorySwapMax=0"]
    return "\n".join(
        [
            *lines,
            "# The machine's ledger, which PrivateTmp would hide and ProtectSystem would make read-only.",
            # `+` runs it outside the sandbox. Only a command line has variables put in.
            f"ExecStartPre=+/bin/mkdir -p -m 1777 {_word(ledger.replace('$', '$$'))}",
            # The mount is also tried for the command above, so `-` must let the folder be missing.
            f"BindPaths={_word(f'-{ledger}')}",
        ]
    )


def _word(text: str) -> str:
    """One word of a unit, in which no specifier such as `%h` is expanded."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
