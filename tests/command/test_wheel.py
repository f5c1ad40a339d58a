"""The wheel from scripts/wheel, and the one that pip builds from a git URL, on a bare system."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

from pythons import MARKS
from test_metrics import fetch
from tools import ROOT, STAND_IN, after_mounting, needs_stand_in, read_until, run

pytestmark = MARKS

WHEEL, SOURCE_WHEEL = os.environ.get("TEST_WHEEL"), os.environ.get("TEST_SOURCE_WHEEL")
SYSTEM_PYTHON = Path("/usr/bin/python3")
GLIBC = r"ld-linux.*|lib(c|dl|m|pthread|rt)\.so\.\d+"
SUM = """if 1:
    import array, gradbus, importlib.resources
    assert (importlib.resources.files(gradbus) / "py.typed").is_file()
    gradbus.Client().join().allreduce(numbers := array.array("i", [21] * 100_000))
    print("the sum is", *set(numbers))
"""


def install(wheel, folder):
    run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder / "venv")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    run(*pip, "install", "--no-index", wheel)
    return folder / "venv/bin"


def bare_system(wheel, folder):
    """A root with glibc, Python and the wheel. Gives the start of a command there, and its bin."""
    root, programs = folder / "root", install(wheel, folder)
    modules = Path(run(SYSTEM_PYTHON, "-c", "import os; print(os.__file__)").strip()).parent
    listing = run("ldd", SYSTEM_PYTHON, *modules.glob("lib-dynload/_ctypes.*"))
    for file in {SYSTEM_PYTHON, *map(Path, re.findall(r"(/\S+) \(0x", listing))}:
        (root / file.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file.relative_to("/"))
    for tree in (modules, programs.parent):
        shutil.copytree(tree, root / tree.relative_to("/"), symlinks=True)
    for name in ("dev", "proc", "sys"):
        (root / name).mkdir()
    mounts = [f"mount --rbind /{name} {root}/{name}" for name in ("dev", "proc", "sys")]
    return [*after_mounting(*mounts), "/usr/sbin/chroot", root], programs


def test_it_needs_only_glibc_and_has_the_licence_of_each_library_that_it_carries(folder):
    assert "-abi3-manylinux_" in WHEEL
    zipfile.ZipFile(WHEEL).extractall(folder)
    carried = {path.name for path in (folder / "gradbus.libs").iterdir()}
    assert all(re.search(r"-[0-9a-f]{8}\.so", name) for name in carried)
    programs = [p for p in folder.rglob("*") if p.is_file() and p.read_bytes()[:4] == b"\x7fELF"]
    needed = set(re.findall(r"NEEDED +(\S+)", run("objdump", "-p", *programs)))
    assert {name for name in needed - carried if not re.fullmatch(GLIBC, name)} == {
        "libgradbus.so.0"
    }
    (index,) = folder.glob("*.dist-info/licenses/libraries/README")
    licences = dict(re.findall(r"^(\S+): (\S+);", index.read_text(), re.M))
    assert licences.keys() == carried
    assert all("opyright" in index.with_name(name).read_text() for name in licences.values())


def test_it_works_on_a_bare_system_on_one_node_and_on_two(folder, port, start):
    inside, programs = bare_system(WHEEL, folder)
    python, gradbus = programs / "python", programs / "gradbus"
    assert run(*inside, python, "-c", SUM) == "the sum is 21\n"
    for flags in ([], ["--local-nodes", 2], ["--preload"]):
        output = run(*inside, gradbus, "run", "-n", 2, *flags, python, "-c", SUM)
        assert output.count("the sum is 42\n") == 2
    assert "from the wheel, without RDMA" in run(*inside, gradbus, "doctor")
    daemon = start(*inside, programs / "gradbusd", "--socket=/tmp/s", f"--metrics=127.0.0.1:{port}")
    read_until(daemon, "listening")
    assert "gradbus_" in fetch(f"127.0.0.1:{port}")


def test_the_shim_has_its_sealed_boxes_on_a_bare_system(folder):
    inside, programs = bare_system(WHEEL, folder)
    code = """if 1:
        import ctypes
        from gradbus._library import LIBRARY_FOLDER
        shim = ctypes.CDLL(str(LIBRARY_FOLDER / "libgradbus-nccl.so"))
        print(shim.ncclGetUniqueId(ctypes.create_string_buffer(128)))
    """
    assert run(*inside, programs / "python", "-c", code, NCCL_SOCKET_IFNAME="=lo") == "0\n"


def test_the_systems_ucx_comes_first(folder):
    assert re.search(r"UCX +1\.\d+\.\d+, ", run(install(WHEEL, folder) / "gradbus", "doctor"))


@needs_stand_in
def test_it_has_the_gpu_kernels(folder):
    bench = [install(WHEEL, folder) / "gradbus", "bench", "--device", "-e", 64, "-n", 1]
    assert "0 OK" in run(*bench, LD_LIBRARY_PATH=STAND_IN)


def test_one_from_a_git_url_works_and_names_the_packages_that_it_lacks(folder):
    inside, programs = bare_system(SOURCE_WHEEL, folder)
    python, gradbus = programs / "python", programs / "gradbus"
    assert run(gradbus, "run", "-n", 2, python, "-c", SUM).count("the sum is 42\n") == 2
    for command in ([gradbus, "run", "-n", 1, python], [python, "-c", SUM]):
        output = run(*inside, *command, status=1)
        assert re.search(r"sudo apt install .*libjansson4 .*libsodium23", output)


def test_a_build_names_the_packages_that_it_lacks(folder):
    for name in ("numa", "jansson", "ucx"):
        (folder / f"{name}.pc").write_text(f"Name: {name}\nDescription: none\nVersion: 2.0\n")
    output = run("cmake", "-S", ROOT, "-B", folder / "build", status=1, PKG_CONFIG_LIBDIR=folder)
    # That of jansson is too old.
    assert "sudo apt install liburing-dev libinih-dev libjansson-dev libmicrohttpd-dev" in output
