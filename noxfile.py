"""Tasks for developers and CI. `nox -l` lists them."""

import re
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = [
    "lint",
    "types",
    "numpy",
    "numba",
    "strict",
    "jax",
    "counts",
    "examples",
    "docs",
    "package",
]

PROJECT = nox.project.load_toml("pyproject.toml")
ADAPTERS = "plot,tables,xarray,dask"


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def pytest(session, backends, *more):
    session.run("pytest", "-q", "-n", "auto", f"--backend={backends}", *more, *session.posargs)


@nox.session
def numpy(session):
    """Everything on NumPy without Numba, with the adapters and the docstrings' examples."""
    session.install("-e", f".[test,{ADAPTERS}]", *group("adapters"))
    pytest(session, "numpy")
    session.run(
        "pytest",
        "-q",
        "--doctest-modules",
        "--ignore-glob=*/_backends/*jax*",
        "--ignore-glob=*cupy*",
        "--ignore-glob=*torch*",
        "--ignore-glob=*/on_strict.py",
        "--ignore-glob=*/_kernels/*",
        "src",
    )


@nox.session
def numba(session):
    """The same with Numba's kernels for calls of every size, and the kernels' own tests."""
    session.install("-e", f".[test,fast,{ADAPTERS}]", *group("adapters"))
    pytest(session, "numba")
    # Most processors have half as many lanes as the widest.
    session.env.update({"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "-avx512f"})
    pytest(session, "numba", "tests/test_kernels.py", "-k", "not process")


@nox.session
def strict(session):
    """CuPy's plan: on array-api-strict, which refuses host copies, and with its kernels' source."""
    session.install("-e", ".[test]", "array-api-strict")
    pytest(session, "strict,cuda-source")


@nox.session
def jax(session):
    """JAX on the CPU: eager and jitted, with and without x64."""
    session.install("-e", ".[test,jax]", "array-api-strict")
    session.env["JAX_PLATFORMS"] = "cpu"
    pytest(session, "jax-jit,jax32,jax32-jit")
    # Those cover the optimised arithmetic. The rest compiles much faster without.
    session.env["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    pytest(session, "jax")


@nox.session
@nox.parametrize("library", ["cupy", "xla"])
def counts(session, library):
    """Compile for an H100 without one, and bound launches, bytes moved and temporaries."""
    if sys.platform != "linux":
        session.skip("the CUDA wheels are for Linux")
    # The tools read these versions' private bindings and program text.
    pinned = {"cupy": "cupy-cuda13x[ctk]==14.2.0", "xla": "jax[cuda13]==0.11.2"}[library]
    session.install("-e", ".", "pytest", "pytest-xdist", pinned)
    session.run("pytest", "-q", "-n", "2", f"tools/test_{library}_counts.py", *session.posargs)


@nox.session(python="3.11")
def oldest(session):
    """The oldest Python, with the lowest version of each dependency that pyproject.toml allows."""
    extras, project = f"jax,fast,progress,{ADAPTERS}", PROJECT["project"]
    wanted = [
        *project["dependencies"],
        *(r for e in extras.split(",") for r in project["optional-dependencies"][e]),
    ]
    lowest = (requirement.replace(">=", "==") for requirement in wanted)
    session.install(
        "-e", f".[test,{extras}]", *lowest, "distributed", "netCDF4", "polars", "pyarrow"
    )
    # Old libraries warn about their own newer dependencies.
    pytest(session, "numpy", "-W", "ignore")
    pytest(session, "numba", "tests/test_kernels.py", "-k", "not process")
    pytest(session, "jax-jit", "-k", "exact_arithmetic and f64")
    pytest(session, "jax32-jit", "-k", "verge_of_aliasing")


@nox.session(python="3.11", venv_backend="virtualenv")
def torch(session):
    """PyTorch on the CPU: through NumPy's kernels, with gradients, and without float64."""
    session.install("-e", ".[test,fast,torch]", "torch==2.13.0")
    pytest(session, "torch,torch-grad,torch32")
    session.run("pytest", "-q", "docs/test_examples.py", "-k", "torch")


def cuda_version(session):
    try:
        report = session.run("nvidia-smi", external=True, silent=True, log=False)
    except nox.command.CommandFailed:
        session.skip("no GPU")
    return 13 if int(re.search(r"CUDA Version: (\d+)", report)[1]) >= 13 else 12


@nox.session
def cupy(session):
    """CuPy on a GPU."""
    session.install("-e", f".[test,cuda{cuda_version(session)}]")
    session.run("pytest", "-q", "--backend=cupy", *session.posargs)


@nox.session(name="jax-gpu")
def jax_gpu(session):
    """JAX on a GPU."""
    cuda = cuda_version(session)
    session.install("-e", f".[test,cuda{cuda}]", f"jax[cuda{cuda}]")
    session.run("pytest", "-q", "--backend=jax-gpu,jax32-gpu", *session.posargs)


@nox.session(name="torch-gpu")
def torch_gpu(session):
    """PyTorch on a GPU, through CuPy's kernels."""
    session.install("-e", f".[test,torch,cuda{cuda_version(session)}]")
    session.run("pytest", "-q", "--backend=torch-gpu", *session.posargs)


@nox.session
def lint(session):
    """Style, and the direction of imports."""
    session.install("-e", ".", "ruff", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session):
    """mypy on the source."""
    session.install("-e", ".[jax,fast]", "mypy")
    session.run("mypy")


@nox.session
def examples(session):
    """Every example in the README and the manual, and a short run of the benchmarks."""
    session.install("-e", f".[test,fast,jax,{ADAPTERS}]", "optax", *group("adapters"))
    session.run(
        "pytest", "-q", "-n", "auto", "docs/test_examples.py", "-k", "not torch", *session.posargs
    )


@nox.session
def docs(session):
    """Build the manual in docs/_build."""
    session.install("-e", f".[{ADAPTERS}]", *group("docs"))
    session.run("sphinx-build", "-q", "-W", "--keep-going", "docs", "docs/_build")


# What each extra has to make work, beyond the README's example.
EXTRAS = {
    "fast": "import sys; assert 'numba' in sys.modules",
    "jax": "import jax.numpy as jnp; mf.ols(jnp.asarray(X[0]), y[0]).stderr",
    "plot": "mf.plot.coefficients(fit[0])",
    "tables": "mf.formula('params ~ term', fit[:9].to_frame()).summary()",
    "xarray": "import xarray; mf.xarray.line('t', xarray.DataArray(y[0], {'t': range(50)}), 't')",
    "dask": "from dask.array import ones\n"
    "mf.residuals(y.ravel(), ones(y.size, chunks=10**6)).compute()",
    "progress": "mf.top_pairs(y[:9], y[:9], top=1, progress=True)",
}


@nox.session(reuse_venv=False)
def package(session):
    """Run the README's example from a wheel and from a git URL, away from the checkout."""
    root = Path.cwd()
    example = re.search(r"```python\n(.*?)```", (root / "README.md").read_text("utf-8"), re.S)[1]
    session.install("uv")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("uv", "build", "-q", "--wheel", "-o", folder, str(root))
        wheel = next(Path(folder).glob("*.whl")).as_uri()
        runs = {wheel: "", f"git+{root.as_uri()}": ""}
        runs |= {f"manyfit[{extra}] @ {wheel}": code for extra, code in EXTRAS.items()}
        for source, code in runs.items():
            Path("example.py").write_text(example + code, "utf-8")
            isolated = ("uv", "run", "-q", "--isolated", "--no-project", "--with", source)
            session.run(*isolated, "python", "-I", "example.py", silent=True)


@nox.session
def bench(session):
    """The benchmarks. Arguments after -- go to `python -m benchmarks`."""
    session.install("-e", f".[test,fast,jax,{ADAPTERS}]", *group("bench"))
    session.run("python", "-m", "benchmarks", *session.posargs)
