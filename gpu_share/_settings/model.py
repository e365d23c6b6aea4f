"""The pydantic-settings model, and the ways to fill it and read it back."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, PrivateAttr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from gpu_share import _env, _process
from gpu_share._env import PREFIX
from gpu_share._errors import OversubscriptionError, SettingsError
from gpu_share._output import first_few
from gpu_share._settings import auto, values
from gpu_share._settings.env_file import EXPANDED
from gpu_share._settings.layers import RANKS, Given, Layer, Layers, check_name, gather
from gpu_share._sizes import LEARNED, Amount, Limit, parse_size, spell

_SIZES = ("overhead", "host_memory_limit")
_UNSET = {"overhead": "auto", **dict.fromkeys(("release_after", "reserve_timeout", "time_limit"), "never")}
_AS_TEXT = PlainSerializer(str, when_used="unless-none")


def _read_by(reader: Callable[[str], object]) -> PlainValidator:
    return PlainValidator(lambda text: reader(text))  # pydantic would pass its context to a second parameter


_Boolean = Annotated[bool, _read_by(values.boolean)]
_PerDevice = Annotated[Limit | None, _read_by(auto.limit), _AS_TEXT]
_Path = Annotated[Path | None, _read_by(values.path), _AS_TEXT]


class Settings(BaseSettings):
    """The `GPU_SHARE_` settings of this program, read from the environment and `.env`.

    Keyword arguments are the program's defaults: the operator's values outrank them.
    Raises SettingsError for a value that cannot be used.
    """

    __module__ = "gpu_share"
    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True, validate_default=False)

    memory_limit: _PerDevice = None
    memory_fraction: Annotated[float | None, _read_by(values.fraction)] = None
    job_limit: _PerDevice = None
    memory_request: Annotated[Limit | None, _read_by(values.request), _AS_TEXT] = None
    allow_growth: _Boolean = True
    unified_memory: _Boolean = False
    overhead: Annotated[int | None, _read_by(values.overhead)] = None
    lean_context: _Boolean = False
    nvml_view: Annotated[Literal["cap", "card"], _read_by(values.nvml_view)] = "cap"
    pool_retain: Annotated[Amount | None, _read_by(values.retention), _AS_TEXT] = None
    host_memory_limit: Annotated[int | None, _read_by(parse_size)] = None
    guard: Annotated[Literal["auto", "on", "off"], _read_by(values.guard)] = "auto"
    strict: Annotated[bool | None, _read_by(values.boolean)] = None
    require_gpu: _Boolean = False
    reserve: _Boolean = False
    reserve_timeout: Annotated[float | None, _read_by(values.reserve_timeout)] = None
    time_limit: Annotated[float | None, _read_by(values.time_limit)] = None
    idle: Annotated[Literal["keep", "trim", "swap", "park"], _read_by(values.idle)] = "keep"
    idle_after: Annotated[float, _read_by(values.idle_after)] = 10.0
    release_after: Annotated[float | None, _read_by(values.release_after)] = None
    priority: Annotated[int, _read_by(values.priority)] = 0
    mps: _Boolean = False
    label: Annotated[str | None, _read_by(values.label)] = None
    device_names: Annotated[Literal["auto", "uuid", "index"], _read_by(values.device_names)] = "auto"
    state_dir: _Path = None
    history: Annotated[Path | Literal["off"] | None, _read_by(values.history), _AS_TEXT] = None
    env_file: _Path = None
    log_level: Annotated[str, _read_by(values.log_level)] = "info"

    _layers: Layers = PrivateAttr()
    _given: dict[str, Given] = PrivateAttr()

    def __init__(self, _layers: Layers | None = None, /, **defaults: object) -> None:
        layers = _layers or gather(_fields(), _process.own_name(), {}, _arguments(defaults), os.environ)
        winners = layers.winners(_fields())
        texts: dict[str, Any] = {field: value.text for field, value in winners.items()}
        if _asks_for_room(winners):
            texts.setdefault("reserve", "true")
        if layers.file_path:
            texts["env_file"] = layers.file_path
        try:
            super().__init__(**texts)
        except ValidationError as error:
            faults = ((str(e["loc"][0]), e["msg"].removeprefix("Value error, ")) for e in error.errors())
            raise SettingsError("\n".join(f"{_quote(f, winners[f])}: {why}" for f, why in faults)) from None
        self._layers, self._given = layers, winners
        _refuse_oversubscription(self)
        _refuse_parking_under_mps(self)

    @property
    def lenient(self) -> bool:
        """Whether STRICT=false was written out, so that a cap which does not hold only gives a warning."""
        return self.strict is False

    def _describe(self, field: str) -> str:
        return describe(self, field)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock sources forget where a value came from, and drop misspelt or unreadable lines silently.
        return (init_settings,)


def load(
    *,
    program: str | None = None,
    flags: Mapping[str, Given] | None = None,
    arguments: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
    env_file: str | os.PathLike[str] | None = None,
) -> Settings:
    """The settings of `program` (by default this one), under `flags` and over `arguments`."""
    all_flags = dict(flags or {})
    if env_file is not None:
        all_flags["env_file"] = Given(os.path.abspath(env_file), "--env-file")
    name = _process.own_name() if program is None else program
    return Settings(gather(_fields(), name, all_flags, _arguments(arguments or {}), environ))


def variable(field: str) -> str:
    """The environment variable of a field."""
    return PREFIX + field.upper()


def given(settings: Settings, field: str) -> Given | None:
    """How a field was written and where, or None if it has its default."""
    return settings._given.get(field)


def source(settings: Settings, field: str) -> str:
    """Where a field's value came from."""
    value = given(settings, field)
    return value.source if value else "default"


def describe(settings: Settings, field: str) -> str:
    """A field for a message: `GPU_SHARE_MEMORY_LIMIT=2g (from .env, line 3)`."""
    return _quote(field, given(settings, field) or Given(spelling(settings, field), "default"))


def as_variables(settings: Settings) -> dict[str, str]:
    """The fields that are set, overrides resolved, as variables that give the same settings without the file."""
    fields = (field for field in _fields() if field in settings._given and field != "env_file")
    return {variable(field): spelling(settings, field) for field in fields}


def spelling(settings: Settings, field: str) -> str:
    """A field's value as one would write it, or "" if it has none."""
    return _spell(field, getattr(settings, field)) or _UNSET.get(field, "")


def for_children(settings: Settings) -> dict[str, str]:
    """Variables that pass these settings on to a child, which still gets its own program's overrides."""
    folder = {_env.FOLDER: _process.STARTING_FOLDER} if settings.env_file else {}
    return settings._layers.exported() | folder


def with_figures(
    settings: Settings, figures: Callable[[str, str, Given], tuple[Given, Given | None]]
) -> Settings:
    """The settings with each `auto` replaced where it stands.

    `figures` is given its field, program and value. It answers with the limit, and any request to go beside it.
    """

    def resolved(layer: Layer) -> Layer:
        new = dict(layer)
        for key, value in layer.items():
            field, dashes, program = key.partition("__")
            if field not in auto.FIELDS or not auto.is_auto(value.text):
                continue
            with contextlib.suppress(
                ValueError
            ):  # another program's override, and that program's error to report
                new[key], request = figures(field, program, value)
                new |= {f"memory_request{dashes}{program}": request} if request else {}
        return new

    layers: dict[str, Any] = {rank: resolved(getattr(settings._layers, rank)) for rank in RANKS}
    return Settings(replace(settings._layers, **layers))


def with_flag(settings: Settings, field: str, value: Given) -> Settings:
    """The settings with one more flag, which outranks every other value of that field."""
    return Settings(replace(settings._layers, flags={**settings._layers.flags, field: value}))


def program(settings: Settings) -> str:
    """The name of the program whose settings these are; "" for one such as `python -c`."""
    return settings._layers.program


def programs(settings: Settings) -> list[str]:
    """The override keys that apply: the program's own, then its ancestors'."""
    return settings._layers.programs


def candidates(settings: Settings, field: str) -> Iterator[tuple[int, str, str, str]]:
    """Each value of a field that some program may get: its rank, its program or "", its text, and `describe`."""
    layers = settings._layers
    defaults = (
        {field: layers.arguments[field]} if layers.arguments.get(field, 0) == given(settings, field) else {}
    )
    for rank, layer in enumerate((layers.flags, layers.environment, layers.file, defaults)):
        for key, value in layer.items():
            name, _, program = key.partition("__")
            if name == field:
                yield rank, program, value.text, _quote(field, value)


def reachable(settings: Settings, field: str) -> list[tuple[int, str, str, str]]:
    """The `candidates`, less those that a value for all programs outranks."""
    found = list(candidates(settings, field))
    last = min((rank for rank, program, _, _ in found if not program), default=len(RANKS))
    return [each for each in found if each[0] <= last]


def unused_overrides(settings: Settings) -> Iterator[str]:
    """A sentence for each plain variable in the environment that keeps overrides in the file from being used."""
    layers = settings._layers
    for field, plain in layers.environment.items():
        lost = [key for key in layers.file if key.startswith(f"{field}__") and key not in layers.environment]
        if lost and field not in layers.flags:
            yield (
                f"{_quote(field, plain)} wins over the file, so these programs' overrides in {layers.file_path} are "
                f"not used: {first_few([key.partition('__')[2] for key in lost])}; "
                "unset the variable, or move it into the file"
            )


def autos(settings: Settings) -> Iterator[tuple[str, str]]:
    """The program and the source of each `auto`. One that another value outranks for all programs does not count."""
    for field in auto.FIELDS:
        yield from (
            (program, why) for _, program, text, why in reachable(settings, field) if auto.is_auto(text)
        )


def overridden_programs(settings: Settings) -> list[str]:
    """The override keys of all programs that have settings of their own."""
    return sorted({key.partition("__")[2] for key in settings._layers.overrides()})


def with_program(settings: Settings, key: str) -> Settings:
    """The settings of the program with this override key, if this one starts it."""
    return Settings(replace(settings._layers, programs=[key, *programs(settings)], program=key))


def of_other_programs(settings: Settings) -> dict[str, Settings]:
    """`with_program` for each other program that has overrides."""
    return {
        key: with_program(settings, key)
        for key in overridden_programs(settings)
        if key not in programs(settings)
    }


def overridden_fields(settings: Settings) -> list[str]:
    """The fields whose value is an override for this very program."""
    layers, key = settings._layers, _process.override_key(program(settings))
    return [
        field
        for field, value in settings._given.items()
        if any(layer.get(f"{field}__{key}") is value for layer in (layers.environment, layers.file))
    ]


def _asks_for_room(winners: Mapping[str, Given]) -> bool:
    """A request that the user wrote for a capped program is to be reserved, unless RESERVE says otherwise."""
    request = winners.get("memory_request")
    has_cap = not winners.keys().isdisjoint(("memory_limit", "memory_fraction", "job_limit"))
    return bool(request and has_cap and LEARNED not in request.source)


def _fields() -> list[str]:
    return list(Settings.model_fields)


def _arguments(arguments: Mapping[str, object]) -> Layer:
    where = "the program's arguments"
    for field in arguments:
        check_name(_fields(), field, field, where)
    texts = {field: _spell_argument(field, value) for field, value in arguments.items()}
    return {field: Given(text, where) for field, text in texts.items() if text}


def _spell_argument(field: str, value: object) -> str:
    # In code a large int can only be bytes. A small one stays a bare number, which is refused as ambiguous.
    is_size = field in (*_SIZES, "memory_limit", "job_limit", "memory_request", "pool_retain")
    if isinstance(value, int) and is_size:
        return spell(value) if value >= 1 << 20 else str(value)
    if isinstance(value, Mapping):
        return ",".join(f"{device}={_spell_argument(field, size)}" for device, size in value.items())
    return _spell(field, value).strip()


def _spell(field: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and field in _SIZES:
        return spell(value)
    if isinstance(value, float) and field in ("idle_after", "release_after", "reserve_timeout", "time_limit"):
        return f"{value:.9f}".rstrip("0").rstrip(".") + "s"
    return "" if value is None else str(value)


def _quote(field: str, value: Given) -> str:
    where, is_learned, reason = value.source.partition(LEARNED)
    if is_learned:
        figure = "no size yet" if auto.is_auto(value.text) else value.text
        return f"{_quote(field, Given('auto', where))}{LEARNED}{figure}: {reason}"
    text = value.text if len(value.text) <= 80 else value.text[:77] + "..."
    text = text if text.isprintable() else repr(text)
    where, is_override, name = value.source.rpartition(f", as {_env.PREFIX}")
    where, name = (where, _env.PREFIX + name) if is_override else (value.source, variable(field))
    if EXPANDED in where:
        return f"{name} (from {where})"
    if value.source.startswith("--"):
        return value.source if field == "mps" else f"{value.source} {text}"
    return f"{name}={text} (from {where})"


def _refuse_parking_under_mps(settings: Settings) -> None:
    """A program's own override counts too, since every process of the job is a client."""
    for _, _, text, source in reachable(settings, "idle") if settings.mps else ():
        if text.lower() == "park":
            raise SettingsError(
                f"{source} cannot be used with {describe(settings, 'mps')}, since an MPS client cannot be parked; "
                "write swap instead of park"
            )


def _refuse_oversubscription(settings: Settings) -> None:
    """Refuse a ratio above 1. A size above the card is refused where the card is known."""
    ratios = {"memory_fraction": [settings.memory_fraction]}
    for field in ("memory_limit", "job_limit"):
        limit: Limit | None = getattr(settings, field)
        ratios[field] = [amount.ratio for _, amount in limit.entries] if limit else []
    for field, given_ratios in ratios.items():
        if any(ratio and ratio > 1 for ratio in given_ratios) and not settings.unified_memory:
            raise OversubscriptionError(
                f"{describe(settings, field)} is more than the whole card; write "
                f"{'1' if field == 'memory_fraction' else '100%'} or less, or set "
                f"{variable('unified_memory')}=true to let memory spill into host RAM"
            )
