"""Saved QTensors: in safetensors files, and in pickles."""

import io
import json
import os
import pickle
import pickletools
import re
import stat
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import epifuse as ef

ROOT = Path(__file__).parents[2]
PARTS = ("codes", "scale", "zero", "global_scale", "perm")
FORMATS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "int4", "uint4", "nf4"]


def version_1():
    """Return the contents of tests/data/version-1.*.

    Users have such files, so never regenerate them.
    """
    codes = torch.tensor([[0x21, 0x43, 0x05], [0xEF, 0xCD, 0x0B]], dtype=torch.uint8)
    scale, from_parts = torch.tensor([[1.0, 2.0], [0.5, 4.0]]), ef.QTensor.from_parts
    zero, perm = torch.tensor([[1, 2], [8, 0]], dtype=torch.uint8), torch.tensor([4, 0, 3, 1, 2])
    swizzled = torch.zeros(512, dtype=torch.uint8)
    swizzled[0], swizzled[16] = 128, 126
    plain = torch.tensor([1.0, 2.0])
    return {
        "grouped": from_parts(
            codes, "uint4", 4, scale=scale.half(), zero=zero, perm=perm, columns=5
        ),
        "turned": from_parts(codes, "mxfp4", scale=swizzled, swizzle=True, dtype=torch.float16).T,
        "whole": from_parts(scale.to(torch.float8_e4m3fn)[None], "e4m3", scale=3, global_scale=0.5),
        "plain": plain,
        "tied": plain,
    }


VERSION_1_VALUES = {
    "grouped": [[1, 3, 6, 2, 0], [3, 2, 44, 2.5, 3.5]],
    "turned": [[1, -3], [2, -2], [3, -1.5], [4, -1], [6, -0.75], [0, 0]],
    "whole": [[[1.5, 3], [0.75, 6]]],
    "plain": [1, 2],
    "tied": [1, 2],
}


def samples():
    x = torch.randn(2, 5, 37, dtype=torch.bfloat16)
    tensors = {name: ef.quantize(x, name, (2, 16)) for name in FORMATS}
    for name in ("mxfp8", "mxfp6", "mxfp4", "nvfp4"):
        tensors[name] = ef.quantize(x.half(), name)
        tensors[f"{name}.swizzled"] = ef.quantize(x.float(), name, axis=-2, swizzle=True)
    tensors["expert"], tensors["turned"] = tensors["uint4"][1], tensors["int4"].mT
    tensors["empty"], tensors["by_row"] = (
        ef.quantize(x[:, :0], "int4"),
        ef.quantize(x, "int8", (1, -1)),
    )
    return tensors | {f"old.{name}": tensor for name, tensor in version_1().items()}


def assert_same(actual, expected):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert actual.shape == expected.shape
    if isinstance(expected, ef.QTensor):
        for name in ("format", "block", "axis", "swizzled"):
            assert getattr(actual, name) == getattr(expected, name)
        for got, want in ((getattr(actual, name), getattr(expected, name)) for name in PARTS):
            if not (got is want is None):
                assert_same(got, want)
    else:
        assert actual.tolist() == expected.tolist()


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def through_torch(item, **options):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def test_a_round_trip(path):
    tensors = samples() | {"int4.scale": torch.ones(()), "a:b": torch.ones(0), "": torch.eye(2) > 0}
    ef.save_file(tensors, path, {"format": "pt"})
    assert_all_same(ef.load_file(str(path), torch.device("cpu")), tensors)
    assert metadata_of(path)["format"] == "pt"
    assert all(tensor.is_meta for tensor in ef.load_file(path, "meta").values())


def test_ordinary_files_stay_ordinary(path):
    tensors = {"a": torch.randn(3), "b.codes": torch.arange(4)}
    safetensors.torch.save_file(tensors, path)
    theirs = path.read_bytes()
    assert_all_same(ef.load_file(path), tensors)
    ef.save_file(tensors, path)
    assert path.read_bytes() == theirs


def test_a_file_holds_no_kernels_layout(path):
    x = torch.randn(5, 64)
    tensors = {"w": ef.quantize(x, "nvfp4", swizzle=True), "blocked": ef.block_k(x).T}
    ef.save_file(tensors, path)
    plain = ef.quantize(x, "nvfp4")
    expected = {"w:codes": plain.codes, "w:scale": plain.scale, "blocked": x.T}
    expected["w:global_scale"] = plain.global_scale
    assert_all_same(safetensors.torch.load_file(path), expected)
    assert_same(ef.load_file(path)["blocked"], x.T)


def test_tied_tensors_are_stored_once_and_views_apart(path):
    x, z = torch.randn(6, 6), torch.randn(3, dtype=torch.complex64)
    q = ef.quantize(x, "int4")
    tensors = {"x": x, "same": x.detach(), "q": q, "q.T": q.T, "z": z, "conjugate": z.conj()}
    tensors |= {"T": x.T, "rows": x[:2], "more": x[1:4], "wide": x[0].expand(2, 6)}
    tensors |= {"bits": x.view(torch.int32)}
    ef.save_file(tensors, path)
    loaded = ef.load_file(path)
    assert_all_same(loaded, tensors)
    assert loaded["x"].data_ptr() == loaded["same"].data_ptr() != loaded["rows"].data_ptr()
    assert loaded["q"].codes.data_ptr() == loaded["q.T"].codes.data_ptr()
    assert not {"same", "q.T:codes"} & safetensors.torch.load_file(path).keys()


def model():
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    layers[1].weight = layers[0].weight
    layers[2].weight = torch.nn.Parameter(
        ef.quantize(layers[2].weight.detach(), "uint4", 16), requires_grad=False
    )
    layers[3].register_buffer("blocked", ef.block_k(layers[3].weight))
    return layers


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_state_dict(path, keep_vars):
    saved, other, x = model(), model(), torch.randn(3, 32)
    ef.save_file(saved.state_dict(keep_vars=keep_vars), path)
    other.load_state_dict(ef.load_file(path))
    assert torch.equal(other(x), saved(x))
    assert torch.equal(other[3].blocked.blocks, saved[3].blocked.blocks)


def test_saving_over_the_file_that_tensors_came_from(path):
    tensors = samples()
    ef.save_file(tensors, path)
    loaded = ef.load_file(path)
    ef.save_file(loaded | {"first": torch.ones(999, dtype=torch.int64)}, path)
    assert_all_same(loaded, tensors)
    assert_same(ef.load_file(path)["nvfp4"], tensors["nvfp4"])


def test_loaded_tensors_outlive_their_files_content(path):
    ef.save_file(tensors := samples() | {"plain": torch.randn(5000)}, path)
    loaded = ef.load_file(path)
    # Overwrite without truncating, so that a mapped tensor fails without SIGBUS.
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_all_same(loaded, tensors)
    torch.save(loaded, path)
    with path.open("rb") as file:  # given the file's name, PyTorch would expect safetensors
        assert_all_same(torch.load(file), tensors)


@pytest.mark.parametrize("exists", [True, False])
def test_saving_follows_a_symbolic_link(path, exists):
    (folder := path.parent / "store").mkdir()
    if exists:
        (folder / "real").write_bytes(b"before")
    path.symlink_to("store/real")
    ef.save_file(version_1(), path)
    assert path.readlink() == Path("store/real")
    assert_all_same(ef.load_file(folder / "real"), version_1())
    assert [*folder.iterdir()] == [folder / "real"]


def test_saving_leaves_another_hard_link_its_content(path):
    ef.save_file(version_1(), path)
    (best := path.with_name("best")).hardlink_to(path)
    ef.save_file({"x": X}, path)
    assert_all_same(ef.load_file(best), version_1())
    assert_all_same(ef.load_file(path), {"x": X})


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    umask = os.umask(0o027)
    try:
        ef.save_file({"x": X}, path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    os.utime(path, (0, 0))
    ef.save_file({"x": X}, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604
    assert path.stat().st_mtime > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_an_old_file_keeps_its_owner(path):
    path.touch()
    os.chown(path, 1234, 5678)
    ef.save_file({"x": X}, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(path):
    path.write_bytes(b"before")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=path.name):
        ef.save_file({"x": X}, path)
    assert path.read_bytes() == b"before"


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="Name a regular file"):
        ef.save_file({"x": X}, path)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        ef.save_file({"x": X}, path.parent)
    with pytest.raises(FileNotFoundError, match="absent/model"):
        ef.save_file({"x": X}, path.parent / "absent" / "model")
    assert path.is_fifo()
    assert [*path.parent.iterdir()] == [path]


def test_a_full_disk_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    ef.save_file(version_1(), path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot save .*model\.safetensors"):
            ef.save_file({"large": torch.ones(1 << 20)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_all_same(ef.load_file(path), version_1())
    assert [*path.parent.iterdir()] == [path]


X = torch.ones(2, 8)
W = ef.quantize(X, "int4")


@pytest.mark.parametrize(
    ("tensors", "metadata", "kind", "words"),
    [
        (torch.nn.ReLU(), None, TypeError, "state_dict"),
        ({"step": 3}, None, TypeError, "'step' to a int"),
        ({3: X}, None, TypeError, "must map a str"),
        ({"x": X.to_sparse()}, None, TypeError, "to_dense"),
        ({"x": X.to(torch.complex128)}, None, TypeError, "no torch.complex128"),
        ({"w": W.to("meta")}, None, ValueError, "meta device"),
        ({"w": W, "w:scale": X}, None, ValueError, "'w:scale' is kept"),
        ({"w:zero": W, "w": W}, None, ValueError, "'w:zero' is kept"),
        ({"x:codes": X}, None, ValueError, "Rename"),
        ({"__metadata__": X}, None, ValueError, "Rename"),
        ({"x": X}, {"epifuse": "mine"}, ValueError, "Use another"),
        ({"x": X}, {"step": 3}, TypeError, "Convert both"),
    ],
)
def test_what_cannot_be_saved(path, tensors, metadata, kind, words):
    path.write_bytes(b"before")
    with pytest.raises(kind, match=words):
        ef.save_file(tensors, path, metadata)
    assert path.read_bytes() == b"before"
    assert [*path.parent.iterdir()] == [path]


def test_truncated_and_foreign_files(path):
    ef.save_file(version_1(), path)
    whole = path.read_bytes()
    zipped = (ROOT / "tests" / "data" / "version-1.pt").read_bytes()
    for content in (b"", whole[:5], whole[:99], whole[:-1], whole + b"\n", zipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors: it is truncated, damaged, or"):
            ef.load_file(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ef.load_file(path.parent / "absent")
    with pytest.raises(IsADirectoryError, match="one file"):
        ef.load_file(path.parent)


def with_field(**fields):
    return lambda tensors, layout: layout["quantized"]["grouped"].update(fields)


def with_part(name, change):
    key = f"grouped:{name}"
    return lambda tensors, layout: tensors.update({key: change(tensors.get(key)).clone()})


def as_int64(tensors, layout):
    tensors["grouped:perm"] = tensors["grouped:perm"].long()
    layout["quantized"]["grouped"]["parts"]["perm"] = "int64"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors, _: tensors.pop("grouped:zero"), "'grouped' is damaged.*`zero` is missing"),
        (with_part("global_scale", lambda _: torch.ones(())), "has a part `global_scale`"),
        (
            with_part("scale", torch.Tensor.bfloat16),
            "`scale` is bfloat16, but was saved as float16",
        ),
        (with_part("scale", lambda scale: scale[:1]), r"`scale` has shape \(1, 2\)"),
        (with_part("zero", lambda zero: zero[0, 0]), r"`zero` is uint8 of shape \(\)"),
        (with_part("perm", torch.zeros_like), "each of 0 to 4 once"),
        (as_int64, "must be int32"),
        (with_field(format="int3"), "format='int3' must be one of"),
        (with_field(shape=[2, 7]), "cannot be 7 columns"),
        (with_field(shape=[3, 5]), r"have shape \[2, 5\]"),
        (with_field(shape=[2, 5.0]), "two or more lengths"),
        (with_field(block=[1, 2]), r"needs \(2, 3\)"),
        (with_field(block=[0]), "each positive"),
        (with_field(dtype="int8"), "`dtype` is 'int8'"),
        (with_field(transposed="no"), "must be a bool"),
        (with_field(swizzled=True), "one-byte scales"),
        (with_field(sparsity="2:4"), "has the fields.*sparsity"),
        (with_field(parts={"codes": "uint8"}), "must list codes and scale"),
        (lambda _, layout: layout["quantized"].update(grouped=None), "description is None"),
        (lambda _, layout: layout["quantized"].pop("whole"), "'whole:codes'.*does not describe"),
        (lambda _, layout: layout.update(version=3, more=1), "version 3.*Upgrade epifuse"),
        (lambda _, layout: layout.pop("version"), "`version` is None"),
        (lambda _, layout: layout.pop("tied"), "must have the fields"),
        (lambda tensors, _: tensors.pop("plain"), "'tied' is tied to 'plain'"),
        (lambda tensors, _: tensors.update(tied=X), "'tied' is tied to 'plain'"),
        (lambda tensors, _: tensors.update(whole=X), "'whole' names both"),
    ],
)
def test_mismatched_files(path, damage, words):
    pinned = ROOT / "tests" / "data" / "version-1.safetensors"
    tensors, layout = (
        safetensors.torch.load_file(pinned),
        json.loads(metadata_of(pinned)["epifuse"]),
    )
    damage(tensors, layout)
    safetensors.torch.save_file(tensors, path, {"epifuse": json.dumps(layout)})
    with pytest.raises(ValueError, match=rf"Cannot load .*model\.safetensors.*{words}"):
        ef.load_file(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1', "not JSON"),
        ("[]", r"description is \[\]"),
        ('{"version": 1, "version": 1}', "'version' twice"),
        (None, "must keep its metadata"),
    ],
)
def test_damaged_metadata(path, text, words):
    safetensors.torch.save_file({"w:codes": W.codes}, path, text and {"epifuse": text})
    with pytest.raises(ValueError, match=words):
        ef.load_file(path)


@pytest.mark.parametrize(("suffix", "load"), [("safetensors", ef.load_file), ("pt", torch.load)])
def test_version_1_still_loads(suffix, load):
    loaded = load(ROOT / "tests" / "data" / f"version-1.{suffix}")
    assert {name: tensor.double().tolist() for name, tensor in loaded.items()} == VERSION_1_VALUES
    assert_all_same(loaded, version_1())


def test_version_1_is_still_written(path):
    pinned = ROOT / "tests" / "data" / "version-1.safetensors"
    ef.save_file(version_1(), path)
    assert metadata_of(path) == metadata_of(pinned)
    assert_all_same(*map(safetensors.torch.load_file, (path, pinned)))


def test_only_several_global_scales_need_version_2(path):
    experts = torch.stack([ef.quantize(torch.randn(4, 32), "nvfp4") for _ in range(2)])
    merged = torch.cat(experts.unbind())
    for q, version in [(experts, 2), (merged.T, 2), (experts[1], 1)]:
        ef.save_file({"q": q, "old": W}, path)
        assert json.loads(metadata_of(path)["epifuse"])["version"] == version
        assert q.__reduce_ex__(2)[1][0] == version
        for loaded in (ef.load_file(path)["q"], through_torch(q)):
            assert torch.equal(loaded.dequantize(), q.dequantize())


def test_the_layout_in_the_docs(path):
    w = ef.quantize(torch.randn(64, 256, dtype=torch.bfloat16), "uint4", 128)
    ef.save_file({"w": w, "embedding": X, "head": X}, path)
    text = (ROOT / "docs" / "reference" / "files.md").read_text("utf-8")
    documented = re.search(r"```json\n(.*?)```", text, re.S)[1]
    assert json.loads(metadata_of(path)["epifuse"]) == json.loads(documented)


@pytest.mark.parametrize("copied", [through_torch, lambda item: pickle.loads(pickle.dumps(item))])
def test_pickles(copied):
    tensors = samples()
    assert_all_same(copied(tensors), tensors)
    for requires_grad in (False, True):
        for q in (W.clone().requires_grad_(requires_grad), torch.nn.Parameter(W, requires_grad)):
            loaded, again = copied([q, q])
            assert loaded is again
            assert loaded.requires_grad == requires_grad
            assert isinstance(loaded, torch.nn.Parameter) == isinstance(q, torch.nn.Parameter)
            assert_same(loaded.detach(), W)


def test_map_location_moves_every_part():
    q = through_torch(version_1()["grouped"], map_location="meta")
    assert all(tensor.is_meta for tensor in (q, q.codes, q.scale, q.zero, q.perm))


def test_a_pickle_holds_one_name_of_ours():
    torch.save(torch.nn.Parameter(W, requires_grad=False), file := io.BytesIO())
    code = zipfile.ZipFile(file).read("archive/data.pkl")
    words = [word for _, word, _ in pickletools.genops(code) if isinstance(word, str)]
    ours = [word for word in words if "epifuse" in word or word.startswith("_")]
    assert ours == ["epifuse _unpickle_qtensor"]


def test_newer_and_damaged_pickles():
    rebuild, (version, description, parts, *flags) = W.__reduce_ex__(2)

    class Saved(tuple):
        def __reduce_ex__(self, protocol):
            return rebuild, tuple(self)

    with pytest.raises(ValueError, match="Upgrade epifuse"):
        through_torch(Saved([3, "anything"]))
    with pytest.raises(ValueError, match="`scale` is missing"):
        through_torch(Saved([version, description, {"codes": parts["codes"]}, *flags]))
