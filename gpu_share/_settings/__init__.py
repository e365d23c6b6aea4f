"""The settings: read from flags, the environment, `.env` and the program's arguments, in that order of rank."""

from gpu_share._settings.layers import RANKS, Given
from gpu_share._settings.model import (
    Settings,
    as_variables,
    autos,
    candidates,
    describe,
    for_children,
    given,
    load,
    of_other_programs,
    overridden_fields,
    overridden_programs,
    program,
    programs,
    reachable,
    source,
    spelling,
    unused_overrides,
    variable,
    with_figures,
    with_flag,
    with_program,
)
