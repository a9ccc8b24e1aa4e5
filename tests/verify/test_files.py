"""`normjax verify --arrays`, `normjax verify FILE.py:NAME` and `normjax vectors`."""

import inspect
import json
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normjax
from normjax.cli import main
from normjax.verify._selftest.norms import NORMS, OPERANDS, OPTIONS
from tests.verify.functions import layer_norm_dump

DUMP = layer_norm_dump(None, np.float32, width=16)
HALF = layer_norm_dump(None, jnp.bfloat16, width=16)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command):
        status = main(command.split())
        return status, "".join(capsys.readouterr())

    return run


def verify(run, arrays, flags="", save=np.savez):
    save("dump.npz", **arrays)
    return run(f"verify --arrays dump.npz --function layer_norm {flags}")


def each(change, arrays=DUMP):
    return {name: change(array) for name, array in arrays.items()}


def without(*names):
    return {name: array for name, array in DUMP.items() if name not in names}


RENAMED = {"scale": "Weight", "bias": "beta", "dscale": "grad_weight", "dy": "grad_output"}


@pytest.mark.parametrize(
    "arrays",
    [
        each(lambda x: np.asfortranarray(x.astype(">f4"))),
        each(lambda x: x.astype(np.float64)),
        {RENAMED.get(name, name): x for name, x in DUMP.items()} | {"eps": 1e-6, "axis": [-1]},
    ],
    ids=["big-endian Fortran", "float64", "other names and scalars"],
)
def test_a_dump_reads_the_same_however_it_was_saved(run, arrays):
    plain = json.loads(verify(run, DUMP, "--json")[1])
    status, text = verify(run, arrays, "--json", np.savez_compressed)
    assert status == 0 and json.loads(text)["findings"] == plain["findings"]


def test_bfloat16(run):
    safetensors = pytest.importorskip("safetensors.numpy")
    safetensors.save_file(HALF, "dump.safetensors", {"function": "layer_norm"})
    assert run("verify --arrays dump.safetensors")[0] == verify(run, HALF)[0] == 0
    widened = each(lambda x: x.astype(np.float32), HALF)
    status, text = verify(run, widened)
    assert status == 0 and "Judged as bfloat16" in text
    assert verify(run, widened, "--dtype float32")[0] == 1


def test_a_wrong_dump_and_the_options(run):
    status, text = verify(run, DUMP | {"dscale": 2 * DUMP["dscale"], "step": 3})
    assert status == 1 and "wrong for scale." in text and "ignored: step." in text
    status, text = verify(run, DUMP | {"epsilon": 1e-6}, "--epsilon 1e-3")
    assert status == 1 and "overrides the file's epsilon" in text


def test_part_of_a_dump(run):
    assert verify(run, without("dscale", "dbias", "y"), "--wrt x")[0] == 0
    forward = without("dy", "dx", "dscale", "dbias") | {"mean": DUMP["x"].mean(-1, keepdims=True)}
    assert verify(run, forward, "--values-only")[0] == 0
    assert verify(run, forward | {"mean": np.zeros(8, np.float32)}, "--values-only")[0] == 1


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        (without("dy"), "", "needs: x (8, 16), scale (16,), bias (16,), dy (8, 16), dx (8, 16)"),
        (without("scale"), "", "scale is missing"),
        (without("x"), "", "x is missing"),
        (DUMP | {"dx": DUMP["dx"].T}, "", "dx has shape (16, 8) in place of (8, 16)"),
        (DUMP | {"x": np.float32(1)}, "", "too few axes"),
        (DUMP | {"x": HALF["x"].view(np.uint16)}, "", "x is uint16"),
        (DUMP | {"bias": None}, "", "Pickled objects"),
        (DUMP | {"weight": DUMP["scale"]}, "", "both stand for scale"),
        (DUMP | {"epsilon": "tiny"}, "", "epsilon must be a number"),
        (DUMP | {"mask": DUMP["x"]}, "", "other values than 0 and 1"),
        (DUMP, "--num-groups 2", "layer_norm has no --num-groups"),
        (DUMP, "--gate-first", "there is no gate"),
        (DUMP | {"gate": DUMP["scale"]}, "", "gate has shape (16,) in place of (8, 16)"),
        (DUMP, "--axis 2", "must name axes of x's shape"),
        (DUMP, "--wrt residual", "--wrt must be among"),
        (DUMP, "--forward", "would have no effect"),
        (DUMP, "rms_norm", "takes one name"),
    ],
)
def test_a_dump_that_cannot_be_checked(run, arrays, flags, message):
    status, text = verify(run, arrays, flags)
    assert status == 2 and message in text


def test_files_that_hold_no_arrays(run, tmp_path):
    np.save("one.npy", DUMP["x"])
    (tmp_path / "cut.safetensors").write_bytes(b"12345")
    with zipfile.ZipFile("model.pt", "w") as file:
        file.writestr("data.pkl", "")
    for name in ("one.npy", "cut.safetensors", "model.pt", "absent.npz"):
        status, text = run(f"verify --arrays {name} --function layer_norm")
        assert status == 2 and name in text and "safetensors" in text


def test_a_folder_gives_one_table(run, tmp_path):
    status, text = run("verify --arrays .")
    assert status == 2 and "holds no .npz or .safetensors" in text

    (tmp_path / "more").mkdir()
    (tmp_path / "notes.txt").write_text("not arrays")
    np.savez("a.npz", **DUMP, function="layer_norm")
    np.savez("more/b.npz", **DUMP, function="layer_norm", step=3)
    status, text = run("verify --arrays .")
    assert status == 0 and text.count("verdict") == 1 and text.endswith("2 passed, 0 failed.\n")
    assert "more/b.npz: Not known, and so ignored: step." in text

    np.savez("c.npz", **without("dy"), function="layer_norm")
    status, text = run("verify --arrays .")
    assert status == 2 and "dy is missing" in text and "0 failed, 1 not checked." in text

    np.savez("more/b.npz", **DUMP | {"dscale": 2 * DUMP["dscale"]}, function="layer_norm")
    status, text = run("verify --arrays .")
    assert status == 1 and "more/b.npz: dscale is wrong: it is 2 times" in text
    saved = json.loads(run("verify --arrays . --json")[1])
    rows = [(each["file"], each["ok"]) for each in saved["results"]]
    assert not saved["ok"] and rows == [("a.npz", True), ("c.npz", False), ("more/b.npz", False)]


KERNEL = """
import jax, jax.numpy as jnp
from normjax.verify import assert_gradients
print("loading")

def norm(x, weight, eps):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight

def sine(x):
    return jnp.sin(x)

def wrong(dy, x):
    return dy * jnp.sin(x)

def example():
    return sine, jnp.arange(3.0)

def asserts():
    assert_gradients(*example(), backward=wrong)

def nothing():
    pass

def stops(x):
    raise SystemExit(0)
"""


@pytest.mark.parametrize(
    ("command", "expected", "words"),
    [
        ("norm --function rms_norm --epsilon 1e-3 --shape 2,8", 0, "weight (8,) in float32"),
        ("example", 0, "Gradients are right."),
        ("sine --backward kernel.py:wrong --arrays x.npz", 1, "wrong for x"),
        ("asserts", 1, "wrong for x"),
        ("sine --function weight_norm", 2, "--function must be one of"),
        ("norm", 2, "needs --epsilon"),
        ("example --shape 3", 2, "brings its own inputs"),
        ("nothing", 2, "but got NoneType"),
        ("stops", 2, "could not be checked"),
        ("absent", 2, "It has: assert_gradients, norm"),
    ],
)
def test_a_function_in_a_file(run, tmp_path, command, expected, words):
    (tmp_path / "kernel.py").write_text(KERNEL)
    np.savez("x.npz", x=np.arange(3.0))
    status, text = run(f"verify kernel.py:{command}")
    assert status == expected and words in text, text


@pytest.mark.parametrize("name", NORMS)
def test_the_formulas_have_the_library_s_defaults(name):
    norm = NORMS[name]
    assert set(norm.defaults) <= {*OPERANDS, *OPTIONS}
    library = inspect.signature(getattr(normjax, name, normjax.NormSpec)).parameters
    options = [option for option in norm.options if option != "training"]
    assert [library[each].default for each in options] == [norm.defaults[each] for each in options]


def test_vectors_hold_hard_inputs_with_their_exact_results(run, tmp_path):
    assert (
        run("vectors --function group_norm --num-groups 2 --dtype bfloat16 --shape 3,5,8")[0] == 0
    )
    vectors = {path.name.split(".")[1]: np.load(path) for path in tmp_path.glob("vectors/*")}
    x = {kind: vector["x"] for kind, vector in vectors.items()}
    assert x["far-from-zero"].min() > 25 and np.abs(x["outliers"]).max() > 9000
    assert not x["constant-rows"][:2].std((1, 2)).any() and x["odd-width"].shape == (3, 5, 10)
    assert 0 < vectors["mask"]["mask"].mean() < 1

    @jax.jit
    def library(x, scale, bias, dy, mask):
        norm = lambda *args: normjax.group_norm(*args, num_groups=2, mask=mask)  # noqa: E731
        y, pull = jax.vjp(norm, x, scale, bias)
        return y, *pull(dy)

    for vector in vectors.values():
        inputs = [vector[name].astype(float) for name in ("x", "scale", "bias", "dy")]
        assert all(np.array_equal(each, each.astype(jnp.bfloat16)) for each in inputs)
        with jax.enable_x64(True):
            results = library(*inputs, vector.get("mask"))
        for name, result in zip(("y", "dx", "dscale", "dbias"), results, strict=True):
            np.testing.assert_allclose(vector[name], result, rtol=1e-9, atol=1e-9, strict=True)


def test_vectors_with_steps_are_the_library_s_and_can_be_verified(run):
    command = "vectors --function group_norm --num-groups 2 --batch-axes 2 --shape 2,3,2,8"
    command += " --gate-first --round-before-scale --operands shortcut modulation_scale"
    path = run(f"{command} --dtype bfloat16 --kind normal")[1].strip()
    vector = dict(np.load(path))
    names = ("x", "scale", "bias", "gate", "shortcut", "modulation_scale")
    *arrays, factor = (vector[name].astype(jnp.bfloat16) for name in names)
    options = {"num_groups": 2, "batch_axes": 2, "gate_first": True, "round_before_scale": True}
    y = normjax.group_norm(
        **dict(zip(names, arrays, strict=False)), modulation=(factor, None), **options
    )
    assert np.array_equal(y, vector["y"].astype(jnp.bfloat16))
    assert run(f"verify --arrays {path}")[0] == 0


def test_a_dump_with_a_scale_of_x_s_rank_and_a_shortcut(run):
    arrays = {name: x[None] if x.ndim == 1 else x for name, x in DUMP.items()}
    arrays |= {"shortcut": DUMP["x"], "y": DUMP["y"] + DUMP["x"], "dshortcut": DUMP["dy"]}
    assert verify(run, arrays)[0] == 0
    status, text = verify(run, arrays | {"dshortcut": -DUMP["dy"]})
    assert status == 1 and "wrong for shortcut." in text


def test_every_norm_has_plain_vectors_too(run):
    written = run("vectors --function instance_norm --kind normal --shape 2,3,2")[1].split()
    assert [np.load(path).get("activation") for path in written] == ["gelu", None]


def test_vectors_of_the_stages_can_be_verified_and_are_kept(run, tmp_path):
    pytest.importorskip("safetensors")
    command = "vectors --function norm_gradients --norm-type layer --unbiased --kind normal"
    command += " --shape 2,6 --format safetensors"
    path = tmp_path / run(command)[1].strip()
    saved = path.read_bytes()
    status, text = run(f"verify --arrays {path}")
    assert status == 0 and all(name in text for name in ("inv_std", "whitened", "new_scale"))
    status, text = run(f"{command} --seed 1")
    assert (status, path.read_bytes()) == (2, saved) and "--force" in text
    assert run(f"{command} --seed 1 --force")[0] == 0 and path.read_bytes() != saved


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epsilon 0.1", "needs --function"),
        ("--function layer_norm group_norm --shape 2,7", "must divide the 7 channels"),
        ("--function l2_norm --kind mask", "nothing to write"),
        ("--shape 100000,100000", "at most"),
        ("--function l2_norm --operands gate", "l2_norm has no gate"),
        ("--function instance_norm --batch-axes 4", "must come after the 4 axes"),
        ("--shape 8,-1", "positive sizes"),
    ],
)
def test_vectors_that_cannot_be_written(run, tmp_path, flags, message):
    status, text = run(f"vectors {flags}")
    assert status == 2 and message in text and not list(tmp_path.iterdir())
