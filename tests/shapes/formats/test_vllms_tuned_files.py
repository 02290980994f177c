from urllib.parse import quote

import pytest

from tests.shapes.writers import example
from tuner.errors import InputError
from tuner.shapes import read_shapes
from tuner.workload import Gemm

NAME = "N=1536,K=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
TEXT = example("vllm-tuned")


@pytest.fixture
def read_named(tmp_path, notices):
    def read(name, text=TEXT, **flags):
        (folder := tmp_path / "E=8").mkdir()
        (folder / name).write_text(text)
        return read_shapes([str(folder / name)], flags, notices.append)

    return read


@pytest.mark.parametrize("name", [NAME, NAME.replace(",128]", ", 128] (1)"), quote(NAME)])
def test_the_name_has_n_and_k_and_the_keys_are_m(read_named, name):
    columns = {"b_layout": "nk", "out_dtype": "bfloat16", "block_scales": True}
    text = TEXT.replace("{", '{"triton_version": "3.5.0",', 1)
    assert read_named(name, text) == [Gemm(m, 1536, 512, "float8_e4m3fn", **columns) for m in (1, 24)]


def test_a_flag_gives_the_outputs_type(read_named):
    assert {gemm.out_dtype for gemm in read_named(NAME, out_dtype="float16")} == {"float16"}


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("", {}),
        (
            ",dtype=fp8_w8a8,block_shape=[128,128]",
            {"b_dtype": "e4m3", "block_scales": True, "quantise_a": True},
        ),
    ],
)
def test_experts_take_two_sizes_from_flags(read_named, kind, columns):
    layer = {"experts": 16, "top_k": 2, "chain": 512, "epilogue": "swiglu", "b_layout": "nk", **columns}
    found = read_named(f"E=16,N=384,device_name=NVIDIA_H200{kind}.json", chain=512, top_k=2)
    assert found == [Gemm(m, 768, 512, "bfloat16", **layer) for m in (1, 24)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("E=8,N=1536,device_name=NVIDIA_H200.json", "hidden size as --chain, and its --top-k"),
        ("E=8,N=1536,device_name=NVIDIA_H200,dtype=fp8_w8a8.json", "the type 'fp8_w8a8'"),
        (NAME.replace("fp8", "int8"), "the type 'int8_w8a8 in blocks of [128,128]'"),
        (NAME.replace("128", "64"), "in blocks of [64,64]"),
    ],
)
def test_other_kinds_are_unsupported(read_named, notices, name, cause):
    assert read_named(name) == [] and cause in notices[-1]


def test_a_renamed_file_is_refused(read_named):
    with pytest.raises(InputError, match="only the file's name holds N, K"):
        read_named("tuned.json")


def test_a_file_for_another_backend_is_told_by_its_tiles(read_named):
    (gemm,) = read_named("E=16,N=384,backend=other.json", '{"4": {"tile_m": 16}}', chain=512, top_k=2)
    assert (gemm.m, gemm.experts) == (4, 16)
