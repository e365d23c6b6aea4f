"""What can be told of a shell command without running it: its program, its settings, and its mistakes."""

import re
import shlex
from collections.abc import Iterator

from gpu_share import _env, _process

_TOKEN = re.compile(
    r"""#.*|&&|&>|[;&|()]|(?:[<>][&|]|[^\s;&|()'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+|['"].*""", re.DOTALL
)
_SEPARATORS = ("&&", "&", ";", "|", "(", ")")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Words that may stand before a program, and commands that only prepare the shell for one.
_PREFIXES = ("env", "exec", "export", "nohup", "time", "{")
_PREPARING = ("cd", "set")
_MID_BLOCK = ("do", "done", "then", "elif", "else", "fi", "esac", "}")
_LONGEST_WORD = 1000


def examine(command: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The first program of a command, and our variables that precede it. Raises ValueError with the cure."""
    tokens = [token for token in _TOKEN.findall(command) if not token.startswith("#")]
    _refuse_background(tokens)
    program, variables = None, []
    for assignments, words in _simple_commands(tokens):
        for name, value in assignments:
            _refuse_naming_cards(name, value)
            if program is None and name.startswith(_env.PREFIX):
                if any(sign in value for sign in "$`"):
                    raise ValueError(f"{name} must be known before the job is placed; write out its value")
                variables.append((name, value))
        if program is None and words and words[0] not in _PREPARING:
            program = _process.program_name(words)
    if tokens and (tokens[0] in _MID_BLOCK or (program is None and "`" not in command)):
        raise ValueError(
            f"{command[:40]!r} is no job by itself, and each line has a shell of its own; "
            "join it to its command on one line, or move both into a script"
        )
    return program or "", tuple(variables)


def _refuse_background(tokens: list[str]) -> None:
    """The shell would exit with 0 at once, whatever became of the command."""
    if "&>" in tokens:
        raise ValueError("/bin/sh may read &> as &, which would hide a failure; write > FILE 2>&1")
    if tokens[-1:] == ["&"]:
        raise ValueError("the final & would hide a failure; remove it, and use -j to run jobs side by side")


def _refuse_naming_cards(name: str, value: str) -> None:
    if name in _VISIBILITY and value not in ("", "-1", f"${name}", f"${{{name}}}"):
        raise ValueError(
            f"{name}={value[:40]} would take the job off the GPU chosen for it; "
            "remove it, and set it for the whole batch if some GPUs must stay unused"
        )


def _simple_commands(tokens: list[str]) -> Iterator[tuple[list[tuple[str, str]], list[str]]]:
    """The assignments and the words of each."""
    assignments, words = list[tuple[str, str]](), list[str]()
    for token in [*tokens, ";"]:
        if token in _SEPARATORS:
            yield assignments, words
            assignments, words = [], []
        elif not words and (assignment := _ASSIGNMENT.fullmatch(_unquoted(token))):
            assignments.append((assignment[1], assignment[2]))
        elif words or token not in _PREFIXES:
            words.append(_unquoted(token))


def _unquoted(word: str) -> str:
    if len(word) > _LONGEST_WORD or not any(sign in word for sign in "'\"\\"):
        return word
    try:
        return "".join(shlex.split(word))
    except ValueError:  # the shell will say that a quote is open
        return word
