# ruff: noqa: E402
import gc
import os
import signal
from importlib.metadata import distributions
from importlib.util import find_spec

# Tests run side by side, and threads that wait for a busy core are very slow.
os.environ["OMP_NUM_THREADS"], os.environ["GOMP_SPINCOUNT"] = "1", "1000"
# Compiling takes nearly all of JAX's time here, and a fifth as long without XLA's optimisations.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if any(x.version.startswith("0.10.") for x in distributions(name="jaxlib")):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # others abort on this flag
gc.set_threshold(20_000, 5, 5)  # imports, traces and tapes make millions of objects that stay

import pytest
import torch
from hypothesis import settings

from mappo.replay.choice import tape_problem

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("SLURM_CONF", os.devnull)  # so that no cluster is asked about a made-up job
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
torch.set_num_threads(1)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the tests' processes would ignore it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Runs land in the test's own folder, and nothing is written to the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True)
def seeded_weights():
    """A module that a test makes starts from the same weights, whichever tests ran before."""
    torch.default_generator.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--cpu-for-cuda", action="store_true", help="run tests/gpu on the CPU")
    parser.addoption("--exhaustive", action="store_true", help="try every case, not a sample")
    parser.addoption("--without-extras", action="store_true", help="skip what lacks a package")


@pytest.fixture
def device(request):
    return "cpu" if request.config.getoption("--cpu-for-cuda") else "cuda"


def pytest_runtest_setup(item):
    stand_in = item.config.getoption("--cpu-for-cuda") and item.path.parent.name == "gpu"
    if item.get_closest_marker("cuda") and not (stand_in or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("tapes") and (problem := tape_problem()):
        pytest.skip(problem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if item.config.getoption("--without-extras") and (package := missing_package(error)):
            pytest.skip(f"needs {package}")
        raise


def missing_package(error):
    """Also behind an error of ours, which says which extra to install."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__context__
    package = (error.name or "").partition(".")[0] if error else ""
    return package if package and not find_spec(package) else None
