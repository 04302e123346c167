"""The wheel and `cmake --install`, used from outside the checkout."""

import re
import shutil
import sys
import sysconfig
import zipfile

import pytest

KERNEL = """
    @declare()
    def f(q, k, v, *, causal):
        return attend(q, k, v, causal=causal)
"""


def succeed(bench, *command, **environment):
    run = bench.execute(*command, **environment)
    assert run.code == 0, run.text
    return run.text


def setting(bench, name):
    found = re.search(rf"^{name}:\w+=(.*)", (bench.executable.parent / "CMakeCache.txt").read_text(), re.M)
    return found[1] if found and not found[1].endswith("NOTFOUND") else ""


def borrowing_environment(bench):
    """Makes env/, which borrows this one's packages so that nothing is downloaded."""
    succeed(bench, sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = bench.folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    del bench.environment["ATTNCHECK_PYTHON"]


@pytest.fixture
def pip(bench):
    if not setting(bench, "CCACHE_PROGRAM"):
        pytest.skip("without ccache, all would be compiled again")
    borrowing_environment(bench)
    bench.environment.pop("ATTNCHECK_CUDA", None)
    # The same compilers and flags as the build's, for the cache's sake.
    bench.environment |= {
        "CC": setting(bench, "CMAKE_C_COMPILER"),
        "CXX": setting(bench, "CMAKE_CXX_COMPILER"),
    }
    options = ("ATTNCHECK_WERROR", "ATTNCHECK_BUNDLES", "ATTNCHECK_QUICK_COMPILE")
    defines = ";".join(f"{name}={setting(bench, name)}" for name in options)
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    return lambda *arguments: succeed(
        bench, "env/bin/python", "-m", "pip", *arguments, *offline, SKBUILD_CMAKE_DEFINE=defines
    )


def use_the_installed_package(bench):
    assert "\nFAIL" in succeed(bench, "env/bin/attncheck", "demo")
    judged = succeed(bench, "env/bin/attncheck", "fuzz", bench.write(KERNEL), "--cases=5", "--where=q_len=3")
    assert "5 cases judged" in judged
    test = """
        import attncheck, kernel
        def test_it():
            assert "/env/" in attncheck.__file__
            assert attncheck.fuzz(kernel.f, seed=1, where="q_len=3")["cases"] == 2
    """
    options = ("--attncheck-cases=2", "--attncheck-report=reports")
    succeed(bench, "env/bin/python", "-m", "pytest", *options, bench.write(test, "test_mine.py", ""))
    assert list(bench.folder.glob("reports/test_it-*/index.html"))
    lacking = bench.execute("env/bin/attncheck", "gate", "cuda")
    assert (lacking.code, "ATTNCHECK_CUDA=ON pip install" in lacking.text) == (3, True), lacking.text


def test_a_wheel(bench, pip):
    pip("wheel", bench.root)
    (wheel,) = bench.folder.glob("attncheck-*.whl")
    assert {"attncheck/py.typed", "attncheck/include/attncheck/plugin.h"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    pip("install", wheel)
    use_the_installed_package(bench)
    # Of the build machine's libraries, only the compiler's own are needed.
    for binary in [
        *bench.folder.glob("env/**/attncheck/_core*.so"),
        *bench.folder.glob("env/**/attncheck/bin/attncheck"),
    ]:
        outside = re.findall(r"(lib[\w+]+)\S* => (?!\S*/env/)", succeed(bench, "ldd", binary))
        assert set(outside) <= {"libc", "libm", "libstdc++", "libgcc_s", "libgomp", "libdl", "libpthread"}


@pytest.mark.soak
def test_a_git_url(bench, pip):
    ignored = shutil.ignore_patterns("build", "build-*", ".venv", ".git", ".*_cache", "__pycache__")
    shutil.copytree(bench.root, bench.folder / "clone", ignore=ignored)
    git = ("git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        succeed(bench, *git, *command)
    pip("install", f"git+{(bench.folder / 'clone').as_uri()}")
    shutil.rmtree(bench.folder / "clone")
    use_the_installed_package(bench)


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not installed")
def test_the_manylinux_wheel(bench):
    version = sysconfig.get_python_version()
    succeed(bench, bench.root / "scripts" / "build-wheels.sh", version, ATTNCHECK_CUDA="OFF")
    borrowing_environment(bench)
    install = (
        "install",
        "--no-index",
        "--no-deps",
        "--ignore-installed",
        f"--find-links={bench.root / 'dist'}",
    )
    succeed(bench, "env/bin/python", "-m", "pip", *install, "attncheck")
    use_the_installed_package(bench)
    # Our own libstdc++ must catch what the system's throws.
    source = (bench.root / "examples" / "naive_attention.c").read_text()
    bench.write(source.replace("a->scale", "fail()"), "kernel.c", "float fail(void);\n")
    bench.write(
        'extern "C" float fail() { throw std::runtime_error("oops"); }', "fail.cpp", "#include <stdexcept>\n"
    )
    flags = ("-shared", "-fPIC", "-fexceptions", f"-I{bench.root / 'kernels' / 'include'}")
    succeed(bench, "gcc", *flags, "kernel.c", "fail.cpp", "-lstdc++", "-lm", "-o", "kernel.so")
    run = bench.execute("env/bin/attncheck", "gate", "./kernel.so", "--fail-fast", "--no-shrink")
    assert "uncaught exception: oops" in run.text, run.text


@pytest.mark.parametrize(
    ("kernel", "library", "source", "needed"),
    [
        ("torch-math", "torch", "raise ModuleNotFoundError('no torch')", "PyTorch 2.9 or later: no torch"),
        ("torch-flex", "torch", "Tensor = None", "PyTorch 2.9 or later: No module named 'torch.nn'"),
        (
            "jax-xla",
            "jax",
            "Array, __version__, __version_info__ = 0, '0.8.1', (0, 8, 1)",
            "JAX 0.8.2 or later: 0.8.1",
        ),
        ("jax-pallas", "jax", "Array = None", "JAX 0.8.2 to 0.12.0, for jax.experimental.pallas"),
    ],
)
def test_an_adapter_says_which_releases_it_needs(bench, kernel, library, source, needed):
    bench.write(source, f"other/{library}/__init__.py", "")
    run = bench.execute(bench.executable, "gate", kernel, PYTHONPATH=str(bench.folder / "other"))
    assert (run.code, f"this adapter needs {needed}" in run.text) == (3, True), run.text
    assert ("Install it for" in run.text, "Traceback" in run.text) == (True, False), run.text


@pytest.fixture
def prefix(bench):
    succeed(bench, "cmake", "--install", bench.executable.parent, "--prefix", "first place")
    return (bench.folder / "first place").rename(bench.folder / "moved here")


def built_and_tested(bench, prefix, project):
    succeed(bench, "cmake", "-S", project, "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed(bench, "cmake", "--build", "out")
    return bench.execute("ctest", "--test-dir", "out", "--output-on-failure")


def test_another_project_gates_its_plug_ins(bench, prefix):
    source = (bench.root / "examples" / "naive_attention.c").read_text()
    bench.write(source, "project/right.c", "")
    bench.write(source.replace("a->scale", "2 * a->scale"), "project/wrong.c", "")
    lists = """
        cmake_minimum_required(VERSION 3.22)
        project(theirs LANGUAGES C)
        enable_testing()
        find_package(attncheck 0.1 REQUIRED)
        foreach(name right wrong)
          add_library(${name} MODULE ${name}.c)
          target_link_libraries(${name} PRIVATE m)
          attncheck_add_gate(${name} OPTIONS --cases 40 --where q_len=1..9 --where kv_len=1..9)
        endforeach()
    """
    bench.write(lists, "project/CMakeLists.txt", "")
    run = built_and_tested(bench, prefix, "project")
    assert re.search(r"right_gate \.+ +Passed", run.text), run.text
    assert re.search(r"wrong_gate \.+\**Failed", run.text), run.text
    assert list(bench.folder.glob("out/wrong_gate/findings/*.json"))

    command = (prefix / "bin" / "attncheck", "fuzz", bench.write(KERNEL), "--cases=5", "--where=q_len=3")
    assert "5 cases judged" in succeed(bench, *command)


def test_the_cuda_example_builds_and_its_gate_runs_where_there_is_a_gpu(bench, prefix, has_gpu):
    if not (nvcc := setting(bench, "CMAKE_CUDA_COMPILER")):
        pytest.skip("there is no nvcc")
    bench.environment["CUDACXX"] = nvcc
    run = built_and_tested(bench, prefix, bench.root / "examples" / "cuda_plugin")
    assert run.code == 0, run.text
    assert re.search(rf"my_attention_gate \.+[ *]+{'Passed' if has_gpu else 'Skipped'}", run.text), run.text
