"""Whether a cap is a card of that size, on the first GPU: each program's smallest cap, and what a cap leaves for data.

    python benchmarks/smallest_caps.py [PART...] [--only NAME...] [--peer ENVIRONMENT]

Needs PyTorch, torchvision, kraken, TensorFlow, JAX, CuPy, ONNX, ONNX Runtime and RapidOCR, or --only.
"""

import functools
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace

import smallest_programs
from guard_bench import BARE, LEAN, PEER, PRODUCT, Bench, Case, Result, parser_for, run_parts, show_peaks
from smallest_search import bisect, is_same
from watching import ALLOCATORS

#: The caps in MiB that each program should run under, by default and with LEAN_CONTEXT. The search starts there.
TARGETS = {
    "kraken": (2048, 1728),
    "resnet": (1024, 768),
    "lstm": (1280, 1024),
    "keras_resnet": (1152, 896),
    "rapidocr": (2048, 1856),
}
FRAMEWORKS = ("torch", "tensorflow", "jax", "cupy")
#: For each framework whose limit is final, programs that start ever more of its libraries.
LIBRARIES = (
    "tensorflow_basics",
    "keras_resnet",
    "tensorflow_basics tensorflow_training",
    "tensorflow_basics tensorflow_libraries",
    "jax_basics",
    "jax_basics jax_libraries",
    "onnx_libraries",
    "rapidocr",
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_PEER_ATTEMPTS = 12
_measuring = threading.Lock()


def case(steps: str, mode: str = PRODUCT, cap: int = 2048, name: str = "", **variables: str) -> Case:
    command = [sys.executable, smallest_programs.__file__, *steps.split()]
    return Case(name or steps, mode, command, _ONE_THREAD | variables, cap)


@functools.cache
def context(bench: Bench, mode: str = PRODUCT) -> int:
    """The MiB that a new context takes."""
    return int(bench.run(case("context", mode)).answer["taken"])


def run(bench: Bench, given: Case) -> Result:
    variables = given.variables | {"PAGE": str(bench.folder / "page.png")}
    if given.mode != PEER:
        return bench.run(replace(given, variables=variables))
    with _measuring:
        variables |= {
            "TURNS": str(bench.folder / "turns"),
            "CAP": str(given.cap),
            "CONTEXT": str(context(bench)),
        }
    in_turn = replace(
        given, command=[*given.command[:2], "take_turn", *given.command[2:]], variables=variables
    )
    for _ in range(_PEER_ATTEMPTS):
        if (result := bench.run(in_turn)).status != smallest_programs.PEER_MISSED_IT:
            return result
    sys.exit(result.errors)


def run_all(bench: Bench, cases: list[Case]) -> list[Result]:
    return bench.side_by_side(functools.partial(run, bench), cases)


def chosen(cases: list[Case], options: Namespace) -> list[Case]:
    return [
        each
        for each in cases
        if each.mode in options.modes and any(name in each.name for name in options.only)
    ]


def draw_page(bench: Bench) -> None:
    import pages

    pages.page().save(bench.folder / "page.png")


def smallest(bench: Bench, options: Namespace) -> None:
    """A cap works if the output is the uncapped run's. That run goes beside the first caps."""
    draw_page(bench)
    modes = bench.modes(PRODUCT, LEAN, PEER)
    cases = chosen(
        [case(name, mode, TARGETS[name][mode == LEAN]) for name in TARGETS for mode in modes], options
    )
    names = list(dict.fromkeys(each.name for each in cases))
    earlier = bench.logged() if options.resume else {}
    uncapped: dict[str, Future[Result]] = {name: Future() for name in names}

    def result(given: Case) -> Result:
        return earlier.get((given.name, given.mode, given.cap)) or run(bench, given)

    def search(start: Case) -> dict[int, tuple[bool, Result]]:
        plain, runs = uncapped[start.name], {}
        if start.mode == BARE:
            plain.set_result(result(start))
            return {}

        def works(cap: int) -> bool:
            runs[cap] = result(replace(start, cap=cap))
            return not runs[cap].status and is_same(runs[cap].answer, plain.result().answer)

        return {cap: (ran, runs[cap]) for cap, ran in bisect(works, start.cap, options.step).items()}

    plain_cases = [case(name, BARE, TF_FORCE_GPU_ALLOW_GROWTH="true") for name in names]
    searches = bench.side_by_side(search, plain_cases + cases)[len(names) :]
    for start, tried in zip(cases, searches, strict=True):
        print(describe(start, tried, uncapped[start.name].result()))


def describe(start: Case, tried: Mapping[int, tuple[bool, Result]], uncapped: Result) -> str:
    line = f"{start.name:13} uncapped {uncapped.peak:5,}  {start.mode:10}"
    if uncapped.status:
        return f"{line} fails without a cap: ...{uncapped.errors[-300:]}"
    least = min((cap for cap, (works, _) in tried.items() if works), default=None)
    if least is None:
        return f"{line} fails up to {max(tried):,} MiB: ...{tried[max(tried)][1].errors[-300:]}"
    result = tried[least][1]
    output = "identical" if result.answer == uncapped.answer else "equal but for rounding"
    line += f" {least:5,} MiB (target {start.cap:,}), peak {result.peak:,}, output {output}"
    if failed := [cap for cap, (works, _) in sorted(tried.items()) if cap > least and not works]:
        line += f"; FAILS AT {failed}"
    if over := {cap: each.peak for cap, (_, each) in sorted(tried.items()) if each.peak > cap}:
        line += f"; PAST THE CAP: {over}"
    return line


def show_answers(bench: Bench, cases: list[Case]) -> None:
    def worded(result: Result) -> Result:
        words = (f"{key} {str(value)[:48]!r}" for key, value in result.answer.items())
        return replace(result, answer={"end": ", ".join(words) or "runs"})

    show_peaks(cases, [*map(worded, run_all(bench, cases))])


def data(bench: Bench, options: Namespace) -> None:
    """What each framework can still allocate under 2 GiB, after a product and a convolution."""
    modes = bench.modes(PRODUCT, LEAN, PEER)
    cases = [case(f"{name}_basics {name}_fill", mode, name=name) for name in FRAMEWORKS for mode in modes]
    show_answers(bench, chosen(cases, options))


def late_libraries(framework: str, mode: str = PRODUCT, allocator: str = "native") -> Case:
    """Fills first, frees a little, and only then starts cuBLAS, cuDNN, cuFFT and cuSOLVER."""
    name = f"late_libraries, {framework}" + (f", {allocator}" if framework == "torch" else "")
    steps = f"{framework}_fill free_a_little {framework}_libraries"
    return case(steps, mode, name=name, **ALLOCATORS[allocator])


def trials(bench: Bench, options: Namespace) -> None:
    """Programs that run on a card of the cap's size, and one that does not."""
    cases = []
    for mode in bench.modes(PRODUCT, LEAN, PEER):
        cases += [
            late_libraries(name, mode)
            for name in ("torch", "jax", "cupy", "onnx")
            if mode != PEER or name == "torch"
        ]
        cases += [case("sized_from_free", mode), case("big_stack", mode), case("big_stack", mode, 3072)]
    cases += [late_libraries("torch", allocator=name) for name in ("expandable", "async")]
    cases += [
        case(
            "tensorflow_fill free_a_little tensorflow_basics tensorflow_training",
            name="late training, tensorflow",
        ),
        replace(late_libraries("tensorflow"), cap=3072),
    ]
    cases += [case(f"{name}_fraction {name}_fill") for name in ("torch", "tensorflow")]
    show_answers(bench, chosen([*cases, case("sized_from_nvidia_smi")], options))


def reserves(bench: Bench, options: Namespace) -> None:
    """What libraries take beside a context and an allocator that has taken all of a known share."""
    draw_page(bench)
    share, overhead = 3072, 1536
    fixed = {"GPU_SHARE_OVERHEAD": f"{overhead}MiB", "GPU_SHARE_ALLOW_GROWTH": "false"}
    cases = [case(steps, mode, share + overhead, **fixed) for steps in LIBRARIES for mode in (PRODUCT, LEAN)]
    cases = chosen(cases, options)
    print(f"a context: {context(bench)} MiB, and {context(bench, LEAN)} with LEAN_CONTEXT")
    for each, result in zip(cases, run_all(bench, cases), strict=True):
        taken = result.peak - share - context(bench, each.mode)
        print(
            f"{each.name:40} {each.mode:10} {result.end + result.errors[-300:] if result.status else taken}"
        )


PARTS: dict[str, Callable[[Bench, Namespace], None]] = {
    part.__name__: part for part in (smallest, data, trials, reserves)
}

if __name__ == "__main__":
    parser = parser_for(__doc__, PARTS)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME", help="cases with such a word in their name"
    )
    parser.add_argument("--modes", nargs="+", default=[PRODUCT, LEAN, PEER], choices=[PRODUCT, LEAN, PEER])
    parser.add_argument("--step", type=int, default=32, help="MiB between the caps that the search may try")
    parser.add_argument("--resume", action="store_true", help="let the search go on from what is in the log")
    run_parts(parser, PARTS)
