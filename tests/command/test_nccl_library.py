"""Which NCCL gradbus opens for itself. Each one here is a stand-in with a version of its own."""

import shutil
from pathlib import Path

import pytest
from tools import BUILD, GRADBUS, run

PROBE = BUILD / "tests/bundle/gpu_list"
SHIM = BUILD / "lib/gradbus/preload/libnccl.so.2"
IN_PACKAGES = "nvidia/nccl/lib"
# Like NCCL, it reaches its own public function through the loader, by a call and by a pointer.
SOURCE = """
int ncclGetVersion(int *version) { *version = VERSION; return 0; }
int (*const volatile pointer)(int *) = ncclGetVersion;
int printf(const char *, ...);
__attribute__((destructor)) static void report(void) {
    int called, pointed;
    ncclGetVersion(&called);
    pointer(&pointed);
    printf("inside: %d %d\\n", called, pointed);
}
"""

pytestmark = [
    pytest.mark.plain_build,
    pytest.mark.skipif(not PROBE.exists(), reason="this build has no GPU support"),
]


@pytest.fixture(autouse=True)
def _hide_other_nccls(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def make_nccl(folder: Path, version: int, *flags: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nccl.c").write_text(SOURCE)
    library = folder / "libnccl.so.2"
    options = ["-shared", "-fPIC", f"-DVERSION={version}", f"-Wl,-soname,{library.name}", *flags]
    run("cc", *options, folder / "nccl.c", "-o", library)
    return library


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_under_the_shim_the_real_one_is_opened_and_calls_only_itself(folder, binding):
    real = make_nccl(folder, 22201, f"-Wl,-z,relro,-z,{binding}")
    output = run(GRADBUS, "preload", PROBE, "nccl", LD_LIBRARY_PATH=folder)
    assert output == f"NCCL: 22201 at {real}\ninside: 22201 22201\n"


def test_under_the_shim_the_systems_is_found():
    plain = run(PROBE, "nccl", status=None)
    if not plain.startswith("NCCL: "):
        pytest.skip("the system has no NCCL")
    assert run(GRADBUS, "preload", PROBE, "nccl") == plain


def test_the_one_that_the_process_has_comes_first(folder):
    loaded = make_nccl(folder / "loaded", 22201)
    other = make_nccl(folder / "other", 22202)
    assert f"at {loaded}\n" in run(PROBE, "nccl", LD_PRELOAD=loaded, LD_LIBRARY_PATH=other.parent)


def test_pips_is_found_unless_the_library_path_has_one(folder):
    packages = folder / "lib/python3.99/site-packages"
    make_nccl(packages / IN_PACKAGES, 22201)
    (packages / "gradbus/bin").mkdir(parents=True)
    in_wheel = shutil.copy(PROBE, packages / "gradbus/bin")
    module = packages / "module.so"
    run("cc", "-shared", "-xc", "/dev/null", "-o", module)
    (folder / "bin").mkdir()
    assert "NCCL: 22201" in run(in_wheel, "nccl")
    assert "NCCL: 22201" in run(PROBE, "nccl", LD_PRELOAD=f"{SHIM}:{module}")
    assert "NCCL: 22201" in run(PROBE, "nccl", PYTHONPATH=f":/absent:{packages}")
    assert "NCCL: 22201" in run(PROBE, "nccl", PATH=f"/absent:{folder}/bin")
    named = make_nccl(folder / "named", 22202)
    assert "NCCL: 22202" in run(in_wheel, "nccl", LD_LIBRARY_PATH=f"{SHIM.parent}:{named.parent}")


@pytest.mark.parametrize(("version", "text"), [(22105, "2.21.5"), (2804, "2.8.4")])
def test_an_old_one_is_refused_with_both_versions(folder, version, text):
    old = make_nccl(folder, version)
    output = run(PROBE, "nccl", status=1, LD_LIBRARY_PATH=folder)
    assert f"NCCL is too old: {old} is {text}, and gradbus needs 2.22\n" in output


def test_one_that_does_not_load_is_named_and_not_passed_over(folder):
    (folder / "libnccl.so.2").touch()
    assert f"{folder}/libnccl.so.2: " in run(PROBE, "nccl", status=1, LD_LIBRARY_PATH=folder)


def test_the_preloaded_shim_keeps_out_the_nccl_that_a_program_was_linked_to(folder):
    real = make_nccl(folder, 22201)
    program = folder / "program"
    (folder / "main.c").write_text("int main(void) { return 0; }")
    # As in PyTorch's wheels, this path comes before LD_LIBRARY_PATH.
    linking = f"-Wl,--no-as-needed,--disable-new-dtags,-rpath,{folder}"
    run("cc", folder / "main.c", linking, real, "-o", program)
    assert run(program) == "inside: 22201 22201\n"
    assert run(GRADBUS, "preload", program) == ""


def test_the_shim_that_ldconfig_sees_does_not_have_nccls_name():
    assert "soname: [libgradbus-nccl.so]" in run("readelf", "-d", BUILD / "lib/libgradbus-nccl.so")
