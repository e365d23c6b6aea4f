"""Programs that never use CUDA run under the preloaded library as they do without it."""

import os
import shutil
import subprocess

from rig import build

# An allocator like jemalloc: preloaded, with static thread-local storage, and not ready before its constructor.
ALLOCATOR = """
#include <stddef.h>
#include <unistd.h>
__attribute__((tls_model("initial-exec"))) __thread char cache[1 << 16];
void *__libc_malloc(size_t);
int allocations;
void *malloc(size_t size) { return allocations += 1 + cache[0], __libc_malloc(size); }
"""
COUNTS = """
#include <dlfcn.h>
#include <stdio.h>
int main() { int before = *(int *)dlsym(0, "allocations"); printf("%d ", before); }
"""
OPENS = """
#include <dlfcn.h>
int main() { return !dlopen("libplugin.so", RTLD_NOW) || !dlopen("$ORIGIN/lib/libplugin.so", RTLD_NOW); }
"""


def compile_c(target, source, *flags):
    subprocess.run(["cc", "-xc", "-", "-o", target, *flags, "-ldl"], input=source, text=True, check=True)


def test_no_driver_is_loaded_and_nothing_allocated_on_the_way_to_main(desk):
    folder = desk.gpu.folder
    compile_c(folder / "allocator.so", ALLOCATOR, "-shared", "-fPIC")
    compile_c(folder / "counts", COUNTS)
    line = f"LD_PRELOAD={folder}/allocator.so counts; grep -c 'libcuda\\|libnvidia' /proc/self/maps; true"
    assert desk.shell(line).stdout == desk.gpu.run(["sh", "-c", line], env=desk.variables).stdout


def test_dlopen_still_finds_what_the_callers_runpath_and_origin_name(desk):
    (lib := desk.gpu.folder / "lib").mkdir()
    compile_c(lib / "libplugin.so", "int plugin;", "-shared", "-fPIC")
    compile_c(desk.gpu.folder / "opens", OPENS, "-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib")
    assert desk.shell("opens").stderr == ""


def test_static_setuid_and_sanitized_programs_run_without_a_word(desk):
    compile_c(desk.gpu.folder / "sanitized", "int main() {}", "-fsanitize=address")
    setuid = shutil.copy("/bin/echo", desk.gpu.folder / "setuid")
    if not os.geteuid():  # for its owner the bit changes nothing
        os.chown(setuid, 65534, 65534)
    os.chmod(setuid, 0o4755)
    done = desk.shell(
        "ASAN_OPTIONS=detect_leaks=0 sanitized && setuid a && static-launch execv - /bin/echo b"
    )
    assert (done.stdout, done.stderr) == ("a\nb\n", "")


def test_the_preloaded_library_asks_for_no_version_of_the_c_library(desk):
    content = desk.shell(
        'grep -ac GLIBC_ "${LD_PRELOAD%%:*}" ' + str(build.program("fill")), check=False
    ).stdout
    assert [int(line.rpartition(":")[2]) > 0 for line in content.split()] == [False, True]
