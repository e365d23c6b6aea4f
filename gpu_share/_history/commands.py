"""Which programs a command will run, as far as its words tell. Pure.

`auto` must choose a cap before the job starts, and `uv run ocr` is not named after the program that will use the GPU.
A word after a launcher's option may be that option's value or the program. Where that is not known both readings are
kept, and the history says which of them is a program.
"""

import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_share._masking import mask
from gpu_share._os import shell_tokens
from gpu_share._os.stopping import SHELLS
from gpu_share._process import override_key, program_name

# These run the command that follows among their arguments, once. The history learns of others by itself.
_ENVIRONMENTS = {
    "uv",
    "uvx",
    "conda",
    "mamba",
    "micromamba",
    "pixi",
    "poetry",
    "pipenv",
    "pipx",
    "pdm",
    "hatch",
}
_LAUNCHERS = {
    *("env", "nice", "ionice", "chrt", "nohup", "setsid", "stdbuf", "taskset", "numactl", "time", "timeout"),
    *("exec", "command", "sudo", "xvfb-run", *_ENVIRONMENTS),
}
_SUBCOMMANDS = ("run", "tool", "exec", "launch")
# An environment or a package is often named like a program, as in `conda run -n ocr segment`.
_NAMING_OPTIONS = (
    "-n",
    "--name",
    "-p",
    "--prefix",
    "--python",
    "-e",
    "--with",
    "--from",
    "--project",
    "--extra",
)
# These may run it several times at once, so their job needs more than that command does.
_MULTIPLIERS = {"xargs", "parallel", "torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "srun"}
# These run whatever a file says for the target that they are given.
_TASK_RUNNERS = {"make", "gmake", "just", "ninja", "snakemake", "tox", "nox"}
# These use no GPU, so `mkdir -p out && ocr page | tee log` is a run of `ocr`.
_BYSTANDERS = {
    *(
        "cd",
        "pushd",
        "popd",
        "set",
        "export",
        "unset",
        "umask",
        "ulimit",
        "trap",
        "wait",
        "exit",
        "read",
        "for",
    ),
    *("true", "false", ":", "test", "[", "[[", "echo", "printf", "sleep", "date", "module", "activate"),
    *("mkdir", "rmdir", "rm", "mv", "cp", "ln", "touch", "chmod", "ls", "mkfifo"),
    *("cat", "tee", "head", "tail", "grep", "sed", "awk", "sort", "cut", "tr", "wc", "gzip", "tar"),
}
_RUN_OTHERS = {*SHELLS, *_MULTIPLIERS, *_TASK_RUNNERS}
UNNAMED = "python"
_GENERIC = {override_key(name) for name in (*_LAUNCHERS, *_RUN_OTHERS, UNNAMED, "__main__")}

_ASSIGNMENT = re.compile(r"\w+\+?=")
_REDIRECTION = re.compile(r"\d*(?:&?>>?|<<?<?)[&|]?(.*)", re.DOTALL)
# A time for `timeout`, or a mask or a list of cores for `taskset`.
_NUMBER = re.compile(r"0x\w+|\d[\d.,-]*[smhd]?")
_DATA_FILE = re.compile(r".*\.(?!sh$|py$)\w+")
# The options may not include -c, which is followed by a command, or -o, which is followed by its value.
_SHELL_AND_SCRIPT = re.compile(r"(?:\S*/)?(\w+)(?: +-[abefnuvx]+)* +(?!-)(?:\S*/)?(\w[\w.+-]{0,99})(?: |$)")
_MOST_STEPS, _MOST_WORDS, _LONGEST_NAME = 16, 100, 100


class Command(NamedTuple):
    """What is kept of a job's command to learn by."""

    #: The same for commands that differ only in their inputs. For one program, that is its override key.
    kind: str
    #: For each step, the names that its program may have.
    steps: Sequence[Sequence[str]] = ()
    #: The same for a command of one step, should its program turn out to be a launcher.
    launched: Sequence[str] = ()
    #: The same only for the very same command; empty if that is not known.
    digest: str = ""
    #: Whether steps may run at the same time.
    is_parallel: bool = False


def read(line: str, program: str) -> Command:
    """`line` is in the shell's syntax. `program` stands in where that tells nothing."""
    operators: set[str] = set()
    try:
        steps = list(_script(mask(line), operators))[:_MOST_STEPS]
    except (shell_tokens.UnknownSyntaxError, ValueError, RecursionError):
        steps = []
    if not steps:
        return of_program(program, line)
    return Command(
        " + ".join(step.kind for step in steps),
        [step.names for step in steps],
        [] if steps[1:] else _names(["env", *steps[0].arguments])[0],
        _digest(line),
        bool(steps[1:] and operators & {"&", "|", "|&"}),
    )


def of_program(program: str, line: str = "") -> Command:
    """For a job whose program is known."""
    return Command(override_key(program), [[program]], digest=_digest(line))


def default_label(program: str, line: str) -> str:
    """The program's name. A shell that runs a script goes by the script's, as a Python does."""
    found = _SHELL_AND_SCRIPT.match(line) if program in SHELLS else None
    return found[2] if found and found[1] == program else program


def is_generic(name: str) -> bool:
    """Whether a program runs others, so that one run of it says nothing of the next."""
    return override_key(name) in _GENERIC


class _Step(NamedTuple):
    kind: str
    names: Sequence[str] = ()
    arguments: Sequence[str] = ()


def _digest(line: str) -> str:
    return line and f"{zlib.crc32(mask(line).encode(errors='backslashreplace')):08x}"


def _script(script: str, operators: set[str]) -> Iterator[_Step]:
    """The steps that may use a GPU. What joins them is added to `operators`."""
    words: list[str] = []
    tokens = shell_tokens.split(re.sub(r"(?m)^[ \t]*#.*|\\\n", "", script).replace("\n", " ;\n "))
    for token in tokens:
        if not token.is_word:
            operators.add(token.text)
            yield from _simple_command(words, operators)
            words = []
        elif redirection := _REDIRECTION.match(token.text):
            if not redirection[1]:
                next(tokens, None)
        elif len(words) < _MOST_WORDS and (words or token.text not in ("\n", *shell_tokens.KEYWORDS)):
            is_quoted = any(sign in token.text for sign in "'\"\\")
            words.append(" ".join(shlex.split(token.text)) if is_quoted else token.text)
    yield from _simple_command(words, operators)


def _simple_command(words: Sequence[str], operators: set[str]) -> Iterator[_Step]:
    names, rest = _names(words)
    last = names[-1] if names else ""
    if last in (*SHELLS, ".", "source"):
        at = next((at for at, word in enumerate(rest) if word[:1] not in "-+" and word != "pipefail"), None)
        if at is None:
            yield _Step(override_key(last), [last])
        elif any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in rest[:at]):
            yield from _script(rest[at], operators)
        elif (script := _name([rest[at]])) != "activate":
            yield _Step(override_key(script), [script], rest[at + 1 :])
    elif last in _MULTIPLIERS:
        yield _Step(f"{last} {' '.join(_names(['env', *rest])[0])}")
    elif last in _TASK_RUNNERS:
        # A file's name is an input, as is the number in `page12`.
        targets = (re.sub(r"\d+", "", word) for word in rest if re.fullmatch(r"\w[\w-]{0,40}", word))
        yield _Step(f"{last} {' '.join([*filter(None, targets)][:3])}")
    elif not _BYSTANDERS.issuperset(names):
        yield _Step(" ".join(map(override_key, names)), names, rest)


def _names(words: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """The names that the program behind any launchers may have, and the arguments after the last of them."""
    names: list[str] = []
    launcher = ""
    for at, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        is_subcommand = launcher and word in _SUBCOMMANDS and words[at + 1 :]
        is_value = launcher in _ENVIRONMENTS and before in _NAMING_OPTIONS
        if is_subcommand or is_value or word[:1] == "-" or _ASSIGNMENT.match(word) or _NUMBER.fullmatch(word):
            continue
        if _name([word]) in _LAUNCHERS:
            launcher, names = _name([word]), []
            continue
        is_python, name = not _name([word]), _name(words[at:])
        follows_option = before[:1] == "-" and before != "--" and "=" not in before
        if is_python or name in _RUN_OTHERS or word.endswith((".py", ".sh")):
            ends = (end for end in range(at + 1, len(words)) if name and _name(words[at:end]) == name)
            return [name or UNNAMED], words[next(ends, len(words)) :]
        if not (names and not follows_option and _DATA_FILE.fullmatch(word)):  # as in `nice -5 ocr page.png`
            names.append(name)
        if not follows_option:
            return names, words[at + 1 :]
    return names, []


def _name(words: Sequence[str]) -> str:
    return program_name(list(words))[:_LONGEST_NAME].encode(errors="backslashreplace").decode()
