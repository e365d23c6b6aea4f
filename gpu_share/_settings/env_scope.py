"""The variables that a line of a `.env` file can refer to: the environment's, and those of earlier lines."""

import io
import re
from collections.abc import Mapping

from dotenv.parser import Binding, parse_stream

from gpu_share._settings.interpolation import Expansion, InterpolationError, expand

# From the line itself, since dotenv's unescaping loses the difference between `\$` and `\\$`.
_QUOTED = re.compile(r"""[^=]*=[^\S\n]*(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_IN_DOUBLE_QUOTES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}
_ASSIGNED = re.compile(r"(?<!\S)(\w+)[^\S\n]*=")
_WITH_A_COLON = re.compile(r"(\s*(?:export\s+)?[\w.-]+[^\S\n]*):")


class Scope:
    """As in Compose, the environment outranks the file."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        #: The file's own variables so far.
        self.defined: dict[str, str] = {}
        self._faulty: set[str] = set()

    def value(self, binding: Binding) -> Expansion:
        """What a line's value comes to. Raises InterpolationError."""
        return expand(_template(binding), self._lookup)

    def define(self, binding: Binding) -> None:
        """Take in a line. A fault in it is another program's affair, until a value of ours needs it."""
        if colon := _WITH_A_COLON.match(binding.original.string):  # Compose also reads `KEY: value`
            binding = next(parse_stream(io.StringIO(f"{colon[1]}={colon.string[colon.end() :]}")))
        if binding.error:  # a default must not stand in for the value that the line was meant to give
            self._faulty.update(_ASSIGNED.findall(binding.original.string))
        if binding.key is None or binding.value is None:
            return
        try:
            self.defined[binding.key] = self.value(binding).text
            self._faulty.discard(binding.key)
        except InterpolationError:
            self.defined.pop(binding.key, None)
            self._faulty.add(binding.key)

    def _lookup(self, name: str) -> str | None:
        if name in self._faulty and name not in self._environ:
            raise InterpolationError(
                f"the value of {name} above it has a faulty quote or ${{...}}, or lacks a variable; correct that line"
            )
        return self._environ.get(name, self.defined.get(name))


def _template(binding: Binding) -> str:
    quoted = _QUOTED.match(binding.original.string)
    if not quoted:
        return binding.value or ""
    if quoted[1] == '"':
        return _ESCAPE.sub(lambda escape: _IN_DOUBLE_QUOTES.get(escape[1], escape[0]), quoted[2])
    return _ESCAPE.sub(lambda escape: "'" if escape[1] == "'" else escape[0], quoted[2]).replace("$", "$$")
