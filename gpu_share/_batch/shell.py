"""What can be told of a shell command without running it: its program, its settings, and its mistakes."""

import os
import re
import shlex
import shutil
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
_PREPARING = (
    *("cd", "pushd", "popd", "set", "shopt", "unset", "umask", "ulimit", "trap", "alias"),
    *(".", "source", "declare", "typeset", "readonly"),
)
# The same for shell functions that have other uses too, by their first two words.
_ACTIVATING = re.compile(
    r"(?:conda|mamba|micromamba) (?:de)?activate|module (?:load|add|unload|purge|use|swap|switch)"
)
_MID_BLOCK = ("do", "done", "then", "elif", "else", "fi", "esac", "}")
_LONGEST_WORD = 1000

DEFAULT = "/bin/sh"
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_OTHER_SHELLS = ("csh", "tcsh", "fish")
_SHEBANG = re.compile(r"#!\s*(?:\S*/env\s+(?:-S\s*)?)?(?P<shell>\S+)\s*(?P<options>.*)")
_SET_OPTIONS = re.compile(r"(?:(?:-[aCefuvx]*o\s+[a-z]+|-[aCefuvx]+)(?:\s+|$))*")


def named_by(first_line: str) -> tuple[str, str]:
    """The shell that a list's `#!` line names, and the text that sets its options before a command."""
    match = _SHEBANG.fullmatch(first_line)
    name = os.path.basename(match["shell"]) if match else ""
    if name in _OTHER_SHELLS:
        raise ValueError(f"{name} cannot run the jobs; write them for sh, or for bash after #!/bin/bash")
    if not match or name not in _SHELLS:  # a comment, or a list that starts `gpu-share batch` on itself
        return DEFAULT, ""
    path = shutil.which(match["shell"]) if "\0" not in first_line else None
    if path is None:
        raise ValueError(f"there is no shell {match['shell'][:80]!r}; install it, or name another after #!")
    options = "" if match["options"] in ("-", "--") else match["options"]
    if not _SET_OPTIONS.fullmatch(options):
        raise ValueError(
            f"{options[:40]!r} cannot be given to each job's shell; keep only options of `set`, such as -e"
        )
    return os.path.abspath(path), f"set {options}; " if options else ""


def examine(command: str, shell: str = DEFAULT) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The first program of a command, and our variables that precede it. Raises ValueError with the cure."""
    tokens = [token for token in _TOKEN.findall(command) if not token.startswith("#")]
    _refuse_background(tokens, shell)
    program, variables = None, []
    for assignments, words in _simple_commands(tokens):
        for name, value in assignments:
            _refuse_naming_cards(name, value)
            if program is None and name.startswith(_env.PREFIX):
                if any(sign in value for sign in "$`"):
                    raise ValueError(f"{name} must be known before the job is placed; write out its value")
                variables.append((name, value))
        if program is None and words and not _only_prepares(words):
            program = _process.program_name(words)
    if program is None and tokens[:1] in (["."], ["source"]):
        raise ValueError(
            f"{command[:40]!r} would change only its own line's shell; join it to each command with &&, "
            "or, if the file is the job, write sh FILE"
        )
    if tokens and (tokens[0] in _MID_BLOCK or (program is None and "`" not in command)):
        raise ValueError(
            f"{command[:40]!r} is no job by itself, and each line has a shell of its own; "
            "join it to its command on one line, or move both into a script"
        )
    return program or "", tuple(variables)


def _only_prepares(words: list[str]) -> bool:
    return words[0] in _PREPARING or _ACTIVATING.fullmatch(" ".join(words[:2])) is not None


def _refuse_background(tokens: list[str], shell: str) -> None:
    """The shell would exit with 0 at once, whatever became of the command."""
    if "&>" in tokens and os.path.basename(shell) not in ("bash", "zsh"):
        raise ValueError(f"{shell} may read &> as &, which would hide a failure; write > FILE 2>&1")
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
