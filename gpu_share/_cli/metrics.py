"""`gpu-share metrics`: print Prometheus text, write it for node_exporter, or serve it."""

import contextlib
import re
import signal
import threading

import click

from gpu_share import _history, _ledger, _settings
from gpu_share._cli import _completion, _options
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._log import log
from gpu_share._os import files

_ADDRESS = re.compile(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253}))?:)?([0-9]{1,5})", re.ASCII)
_LOOPBACK = "127.0.0.1"


@click.command("metrics")
@click.option(
    "--textfile",
    type=_completion.FILE,
    metavar="FILE",
    help="Write them to FILE, for the textfile collector of node_exporter.",
)
@click.option(
    "--serve",
    metavar="[HOST:]PORT",
    help="Serve them over HTTP. Without HOST, only this machine can connect.",
)
@click.option(
    "--labels",
    type=click.IntRange(0, 10_000),
    default=64,
    show_default=True,
    metavar="N",
    help="How many job labels get series of their own. The rest are summed as (other).",
)
@_options.env_file
def command(textfile: str | None, serve: str | None, labels: int, env_file: str | None) -> None:
    """Print metrics on the GPUs and the jobs, for Prometheus.

    Run it as the user whose jobs you watch: the counters come from that user's history.
    """
    if textfile is not None and serve is not None:
        raise click.UsageError("--textfile and --serve contradict each other; give one")
    address = None if serve is None else parse_address(serve)
    try:
        import prometheus_client

        from gpu_share._control.metrics import Exporter
    except ImportError as error:
        raise GpuShareError(
            f"metrics needs prometheus_client ({error}); install it with: pip install prometheus-client"
        ) from None
    settings = _settings.load(env_file=env_file)
    log.setLevel(settings.log_level.upper())
    registry = prometheus_client.CollectorRegistry()
    registry.register(
        Exporter(_ledger.Ledger(settings.state_dir), _history.location(settings.history), labels)
    )
    text = prometheus_client.generate_latest(registry)  # so a server, too, fails at once on a bad ledger
    if address:
        try:
            server, _ = prometheus_client.start_http_server(address[1], address[0], registry)
        except (OSError, UnicodeError) as error:
            raise GpuShareError(
                f"--serve {serve}: {error}; give a free port, on an address of this machine"
            ) from None
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        log.info("serving http://%s:%d/metrics", host, server.server_port)
        _wait_for_signal()
    elif textfile is not None:
        _write(textfile, text)
    else:
        click.echo(text, nl=False)


def parse_address(text: str) -> tuple[str, int]:
    """Host and port. Leaving the host out, as in `:9835`, never opens the server to the network."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match[3]) > 65535:
        raise SettingsError(f"--serve {text[:64]!r} is no address; write 9835, 0.0.0.0:9835 or [::1]:9835")
    return match[1] or match[2] or _LOOPBACK, int(match[3])


def _write(path: str, text: bytes) -> None:
    if not path.endswith(".prom"):
        raise SettingsError(
            f"--textfile {path!r} would be passed over by node_exporter; end its name in .prom"
        )
    try:
        files.put(path, text, 0o644)  # node_exporter runs as another user
    except OSError as error:
        raise GpuShareError(
            f"--textfile {path}: {error.strerror}; give a file in a folder that you may write to"
        ) from None


def _wait_for_signal() -> None:
    """With a handler, since a container's first process ignores SIGTERM otherwise."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
