"""A record in a few lines, for the terminal or as JSON."""

import math
from typing import Any

from gpu_share import _refusal
from gpu_share._output import first_few, printable
from gpu_share._profiling import advice
from gpu_share._profiling.record import ProfileRecord
from gpu_share._profiling.record_file import plain
from gpu_share._profiling.tensors.findings import Analysis

_MOST_HOST_ONLY = 8


def as_data(record: ProfileRecord) -> dict[str, Any]:
    programs = advice.programs(record)
    return {
        "exit_status": record.exit_status,
        "finished": record.finished,
        "programs": plain(programs),
        "job": plain(advice.job(record, programs)),
        "gpus": [
            {"uuid": g.uuid, "name": g.name, "card_peak_mib": g.used.peak, "per_process": g.per_process}
            for g in record.gpus
        ],
        "tensors": [{"program": program, **plain(result)} for program, result in tensor_results(record)],
        "notes": notes(record, programs),
    }


def table(record: ProfileRecord) -> list[list[str]]:
    """The headings, then the rows."""
    headings = ["Program", "Processes>", "GPU peak>", "Needed>", "Host RAM>", "Recommended cap>"]
    return [headings, *_rows(record, advice.programs(record))]


def remarks(record: ProfileRecord) -> list[str]:
    """The lines that follow the table."""
    findings = (["", f"{name}:", *result.text().split("\n")] for name, result in tensor_results(record))
    return [*notes(record, advice.programs(record)), *(line for lines in findings for line in lines)]


def lean_savings(record: ProfileRecord) -> list[str]:
    """Only for a command that has run well with a lean context, since that can harm recursive kernels."""
    return [
        f"With GPU_SHARE_LEAN_CONTEXT=true, a cap of {size(each.lean_cap_mib)} is enough for {each.name}, "
        f"instead of {size(each.recommended_cap_mib)}."
        for each in advice.programs(record)
        if each.lean_cap_mib
    ]


def size(mib: float | None, otherwise: str = "unknown") -> str:
    return otherwise if mib is None else f"{math.ceil(mib):,} MiB"


def tensor_results(record: ProfileRecord) -> list[tuple[str, Analysis]]:
    """For each program and device, the process with the highest peak: its workers repeat one another."""
    best: dict[tuple[str, str], Analysis] = {}
    for process in record.processes:
        for result in process.tensors:
            key = process.program, result.device
            best[key] = max(best.get(key, result), result, key=lambda each: each.peak)
    return sorted(((program, result) for (program, _), result in best.items()), key=lambda x: -x[1].peak)


def notes(record: ProfileRecord, programs: list[advice.Program]) -> list[str]:
    found = []
    if not record.finished:
        found.append(
            "The profiler was stopped before the command ended, so the command may need more than these peaks."
        )
    elif record.refusal:
        found.append(
            f"The command ended with status {record.exit_status} after its cap of {size(record.refusal.cap_mib)} had "
            "refused it memory. So it needs more than these peaks, and the recommended cap is only a guess. "
            f"Raise or remove {_refusal.setting(record.refusal.source)}, and profile again."
        )
    elif record.exit_status:
        found.append(
            f"The command ended with status {record.exit_status}, so it may need more than these peaks."
        )
    elif record.interrupted_by:
        found.append("The command was interrupted: the peaks are those of the part that ran.")
    return found + _notes_on_cards(record) + _notes_on_programs(record, programs)


def _notes_on_cards(record: ProfileRecord) -> list[str]:
    found = []
    if not record.gpus:
        found.append("No GPU was found, so its memory was not recorded.")
    for gpu in record.gpus:
        card = f"{gpu.name} ({gpu.uuid[:12]})"
        whole = f"peaked at {size(gpu.used.peak)}" if gpu.used.peak else "has no figure either"
        if not gpu.per_process:
            found.append(f"The driver gives no per-process figure on {card}. The whole card {whole}.")
        elif record.whole_card:
            found.append(f"The whole of {card} {whole if gpu.used.peak else 'showed no use'}.")
    return found


def _notes_on_programs(record: ProfileRecord, programs: list[advice.Program]) -> list[str]:
    found = []
    if taken := [program.name for program in programs if program.basis == advice.DRIVER]:
        found.append(
            f"The cap for {first_few(taken)} may be more than is needed. It comes from the peak, which "
            "includes any cache, since no PyTorch, TensorFlow or JAX in it said how much was really in use. "
            "That is also why Needed is empty."
        )
    elif _is_known(record) and not any(each.recommended_cap_mib for each in programs):
        found.append(
            f"No program was seen to use a GPU, so no cap is recommended. The driver was asked every "
            f"{record.interval_ms:,} ms; if a program uses it for less than that, lower --interval."
        )
    if growing := [name for name, each in record.programs().items() if advice.needs_one_region(each)]:
        found.append(
            f"The cap for {first_few(growing)} assumes GPU_SHARE_ALLOW_GROWTH=false, since TensorFlow and JAX "
            "waste room when they grow. --verify and --write-env set it."
        )
    if record.tensors_asked and not tensor_results(record):
        found.append(
            "No tensor analysis arrived. It needs a program that uses PyTorch, is started without python -I, "
            "and is not killed by a signal."
        )
    return found


def _is_known(record: ProfileRecord) -> bool:
    return bool(record.gpus) and all(gpu.per_process for gpu in record.gpus)


def _rows(record: ProfileRecord, programs: list[advice.Program]) -> list[list[str]]:
    result = []
    known = _is_known(record)

    def row(name: str, count: int, each: advice.Program | advice.JobAdvice, needed: int | None) -> None:
        gpu = size(each.gpu_peak_mib, "-" if known and not each.recommended_cap_mib else "unknown")
        figures = gpu, size(needed, "-"), size(each.host_peak_mib), size(each.recommended_cap_mib, "-")
        result.append([printable(name, longest=60), f"{count:,}", *figures])

    shown = programs[: sum(bool(program.recommended_cap_mib) for program in programs) + _MOST_HOST_ONLY]
    for program in shown:
        row(program.name, program.processes, program, program.needed_mib)
    if len(shown) < len(programs):
        result.append([f"({len(programs) - len(shown):,} smaller programs)", *[""] * 5])
    row(
        "all together" if record.whole_card else "whole job",
        sum(program.processes for program in programs),
        advice.job(record, programs),
        None,
    )
    return result
