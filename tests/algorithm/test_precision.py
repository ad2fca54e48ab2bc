import os
import pickle
import warnings
from contextlib import suppress

import pytest
import torch
from torch import backends

from mappo.algorithm.precision import products

HAS_NEW = hasattr(backends.cudnn, "conv")
OLD = ("get_float32_matmul_precision()", "cuda.matmul.allow_tf32", "cudnn.allow_tf32")
SWITCHED = [f"{x}.fp32_precision" for x in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")]
OTHERS = ["fp32_precision", "cudnn.fp32_precision", "mkldnn.matmul.fp32_precision"]
NEW = SWITCHED + OTHERS if HAS_NEW else []
SETTINGS = [
    "pass",
    "set_float32_matmul_precision('high')",
    "set_float32_matmul_precision('medium')",
    "cuda.matmul.allow_tf32 = True; cudnn.allow_tf32 = False",
]
NEW_SETTINGS = [
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "cudnn.fp32_precision = 'tf32'",
    "cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = 'ieee'",
]
# No value of the old settings stands for these, so torch's old getters refuse them.
NEW_ONLY_SETTINGS = [
    "cudnn.conv.fp32_precision = 'ieee'",
    "mkldnn.matmul.fp32_precision = 'bf16'",
    "set_float32_matmul_precision('high'); cuda.matmul.fp32_precision = 'ieee'",
]


def run(code, how=eval):
    names = {name: getattr(backends, name) for name in ("cuda", "cudnn", "mkldnn")}
    return how(code, vars(torch) | names | {"fp32_precision": getattr(backends, OTHERS[0], None)})


def readings():
    """What each getter says, leaving out those that raise."""
    found = {}
    for getter in (*OLD, *NEW):
        with suppress(RuntimeError):
            found[getter] = run(getter)
    return found


def in_a_fork(function):
    """The settings belong to the process, and torch has no way back to its defaults."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(write, pickle.dumps(function()))
        except Exception as error:
            os.write(write, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    if isinstance(result, Exception):
        raise result
    return result


pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize("setting", SETTINGS + (NEW_SETTINGS + NEW_ONLY_SETTINGS) * HAS_NEW)
def test_every_getter_works_in_the_block_and_the_users_setting_comes_back(setting, tf32):
    def switch():
        run(setting, exec)
        warnings.simplefilter("error")
        before = readings()
        with suppress(KeyError), products("tf32" if tf32 else "float32"):
            inside = readings()
            raise KeyError
        return before, inside, readings()

    before, inside, after = in_a_fork(switch)
    assert [inside.get(getter) for getter in OLD] == ["high" if tf32 else "highest", tf32, tf32]
    if HAS_NEW:
        assert [inside[getter] == "tf32" for getter in SWITCHED] == [tf32] * 3
    assert before.items() <= after.items()
    if setting not in NEW_ONLY_SETTINGS:
        assert set(after) == {*OLD, *NEW}


@pytest.mark.skipif(not HAS_NEW, reason="needs torch's fp32_precision")
@pytest.mark.parametrize("earlier", ["none", "tf32"])
@pytest.mark.parametrize("kind", ["tf32", "onednn"])
def test_a_later_setting_for_all_backends_has_its_usual_effect(earlier, kind):
    def later(kind):
        backends.fp32_precision = earlier
        with products(kind):
            pass
        backends.fp32_precision = "ieee"
        return [run(getter) for getter in NEW]

    assert in_a_fork(lambda: later(kind)) == in_a_fork(lambda: later(None))


@pytest.mark.skipif(not HAS_NEW, reason="needs torch's fp32_precision")
@pytest.mark.parametrize("setting", SETTINGS + NEW_SETTINGS)
def test_the_users_setting_comes_back_after_onednn(setting):
    def switch():
        run(setting, exec)
        before = readings()
        with products("onednn"):
            inside = readings()
        return before, inside, readings()

    before, inside, after = in_a_fork(switch)
    assert inside["get_float32_matmul_precision()"] == "medium"
    assert before.items() <= after.items()


@pytest.mark.skipif(not HAS_NEW, reason="needs torch's fp32_precision")
def test_of_two_trainers_that_overlap_the_last_puts_the_setting_back():
    one, other = products("onednn"), products("onednn")
    one.__enter__()
    with other:
        one.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "medium"
    assert torch.get_float32_matmul_precision() == "highest"


def test_none_leaves_everything_alone():
    before = readings()
    with products(None):
        assert readings() == before


@pytest.mark.cuda
def test_a_compiled_layer_trains_in_the_block():
    layer = torch.nn.Linear(256, 256, device="cuda")
    x = torch.randn(256, 256, device="cuda")
    wanted = layer(x)
    with products("tf32"):
        got = torch.compile(layer, fullgraph=True)(x)
        got.sum().backward()
    torch.testing.assert_close(got, wanted, atol=1e-2, rtol=0)
    torch.testing.assert_close(layer.weight.grad[0], x.sum(0), atol=0.1, rtol=0)
