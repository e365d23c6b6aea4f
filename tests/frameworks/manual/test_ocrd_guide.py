"""The OCR-D guide on the real `ocrd process`. Stand-ins take the place of its three processors."""

import json
import os
import shlex
import sys

import pytest

from support.manual.pages import blocks

PAGE = "docs/ocrd.md"
CAPS = {"ocrd-sbb-binarize": 4096, "ocrd-kraken-segment": 2048, "ocrd-calamari-recognize": 3072}
METS = """<mets:mets xmlns:mets="http://www.loc.gov/METS/">
<mets:fileSec><mets:fileGrp USE="OCR-D-IMG"/></mets:fileSec></mets:mets>"""
# Takes as many MiB as the workspace's file `needs` says, and notes the size of the card that it sees.
PROCESSOR = """
import json, sys, time
from pathlib import Path
from rig import cuda

name = Path(sys.argv[0]).name
if "--dump-json" in sys.argv:
    tool = {"executable": name, "description": "", "categories": [], "steps": [], "parameters": {}}
    sys.exit(print(json.dumps(tool)))
option = lambda flag: sys.argv[sys.argv.index(flag) + 1]
mets = Path(option("--working-dir"), "mets.xml")
cuda.start()
cuda.allocate(int(mets.with_name("needs").read_text()))
time.sleep(0.3)
mets.with_name(name).write_text(str(cuda.memory_info()[1]))
group = f'<mets:fileGrp USE="{option("--output-file-grp")}"/></mets:fileSec>'
mets.write_text(mets.read_text().replace("</mets:fileSec>", group))
"""


@pytest.fixture
def librarian(reader):
    for name in CAPS:
        reader.write(f"bin/{name}", f"#!{sys.executable}{PROCESSOR}")
        (reader.folder / "bin" / name).chmod(0o755)
    reader.variables["PATH"] += f"{os.pathsep}{reader.folder / 'bin'}"
    reader.variables["GPU_SHARE_HISTORY"] = reader.folder / "history.db"
    reader.write("workflow.sh", *blocks(f"{PAGE}#write-the-workflow"))
    reader.write("books/atlas/mets.xml", METS)
    reader.write("books/atlas/needs", "500")
    return reader


def write_the_caps(reader):
    reader.write(".env", blocks(f"{PAGE}#give-each-processor-a-cap")[0])


def caps_seen(reader):
    return {name: int((reader.folder / "books/atlas" / name).read_text()) for name in CAPS}


def test_each_processor_of_one_book_gets_its_own_cap(librarian):
    write_the_caps(librarian)
    librarian.run(*blocks(f"{PAGE}#run-one-book"))
    assert caps_seen(librarian) == CAPS


def test_profile_writes_a_cap_for_each_processor(librarian):
    librarian.run(blocks(f"{PAGE}#give-each-processor-a-cap")[1])
    written = (librarian.folder / ".env").read_text()
    assert all(f"MEMORY_LIMIT__{name.upper().replace('-', '_')}=" in written for name in CAPS)


def test_a_book_that_a_cap_refused_is_done_the_morning_after(librarian):
    write_the_caps(librarian)
    librarian.write("books/atlas/needs", "2000")
    assert librarian.attempt(*blocks(f"{PAGE}#run-all-the-books")).returncode == 1
    history, resumption = blocks(f"{PAGE}#the-morning-after")
    assert "GPU_SHARE_MEMORY_LIMIT__OCRD_KRAKEN_SEGMENT" in librarian.run(history)
    librarian.run("sed -i s/SEGMENT=2GiB/SEGMENT=3GiB/ .env\n" + resumption)
    assert caps_seen(librarian) == CAPS | {"ocrd-kraken-segment": 3072}


def test_the_caps_hold_as_a_containers_variables(librarian):
    """There is no Docker engine here, so this runs what the container would, with the variables that it would get."""
    write_the_caps(librarian)
    [dockerfile] = blocks("docs/containers.md#several-programs-in-one-container", "dockerfile")
    entry_point = shlex.join(json.loads(dockerfile.partition("ENTRYPOINT")[2]))
    workflow, check = (block.splitlines()[-1] for block in blocks(f"{PAGE}#in-a-container"))
    librarian.run(f"export $(cat .env); rm .env; {entry_point} {workflow}")
    assert caps_seen(librarian) == CAPS
    assert librarian.run(f"gpu-share {check}").splitlines()[-1].strip() == "each program's cap: " + ", ".join(
        f"{name} {cap:,} MiB" for name, cap in CAPS.items()
    )
