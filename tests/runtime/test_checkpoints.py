"""Converted weights mean what their checkpoint does, and what tuner cannot serve is refused by name."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tuner
from tests.support import checkpoints, reference
from tests.support.checkpoints import CONFIGS, compressed, float8, gptq, integers, quantised, varied
from tuner.runtime import checkpoints as converting
from tuner.runtime.schemes import scheme_of

N, K = 200, 384


@pytest.fixture(autouse=True)
def in_several_steps(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(converting, "WEIGHTS_AT_ONCE", 72 * K)


def meaning(weights):
    """[n, k] in float64, by the reference's own unpacking."""
    dtype, data, scales = weights.dtype, weights.data, weights.scales.double()
    if dtype == "float8_e4m3fn":
        by_block = scales.dim() == 2 and scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return data.double() * (scales[:, None] if by_block is False else by_block[: len(data)])
    q = torch.from_numpy(np.ascontiguousarray(reference.unpacked(data.numpy(), dtype)))
    q = checkpoints.FLOAT4_VALUES[q] if "float" in dtype else q
    scales, zeros = (
        each[:, : len(data)].repeat_interleave(len(q) // len(scales), 0)
        for each in (scales, 0 * scales if weights.zeros is None else weights.zeros.double())
    )
    exact = ((q - zeros) * scales).T
    return exact if weights.order is None else exact[:, weights.order.argsort()]


class Transfers(TorchDispatchMode):
    """Notes the operators that would make the host wait for a GPU, apart from `tolist`."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        names = ("_local_scalar_dense", "lift_fresh", "nonzero", "equal", "is_nonzero")
        self.waits += [function] * (function.overloadpacket.__name__ in names)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", CONFIGS)
def test_every_weight_keeps_its_value_and_one_copy_is_left(name):
    tensors, exact = quantised(varied(N, K), CONFIGS[name])
    with Transfers() as transfers:
        weights = tuner.convert_weights(tensors | {"bias": torch.ones(N)}, CONFIGS[name])
    weights = tuner.PackedWeights.from_state_dict(weights.state_dict())
    assert torch.equal(meaning(weights), exact) and not transfers.waits
    assert weights.dtype == scheme_of(CONFIGS[name]).b_dtype
    largest = max(tensors.values(), key=torch.numel)
    assert weights.data.untyped_storage().nbytes() <= largest.untyped_storage().nbytes()
    is_shared, memory = weights.data.data_ptr() == largest.data_ptr(), weakref.ref(largest.untyped_storage())
    del tensors, largest
    assert is_shared == (weights.dtype == "float8_e4m3fn") == (memory() is not None)


def test_the_made_up_checkpoints_are_what_other_libraries_read():
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, FP8BlockDequantizer
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def processed(converter, tensors):
        found = converter.process({f"layer.{name}": each for name, each in tensors.items()})
        return {name.removeprefix("layer."): each for name, each in found.items()}

    tensors, exact = quantised(varied(N, K), CONFIGS["awq"])
    as_theirs = processed(AutoAWQConverter(group_size=64), tensors)
    assert torch.equal(meaning(tuner.convert_weights(as_theirs, CONFIGS["int4-zeros"])), exact)
    tensors, exact = quantised(varied(N, K), CONFIGS["fp8-block"])
    dequantiser = FP8BlockDequantizer(targets=["layer"], dtype=torch.float32)
    assert torch.equal(processed(dequantiser, tensors)["weight"], exact.float())
    tensors, exact = quantised(varied(8, 2880), CONFIGS["mxfp4"])
    theirs = convert_moe_packed_tensors(tensors["blocks"][None], tensors["scales"][None])[0].T
    assert torch.equal(meaning(tuner.convert_weights(tensors, CONFIGS["mxfp4"])), theirs.double())


def test_the_mxfp4_of_compressed_tensors_is_read_too():
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
    config, (given, exact) = (
        compressed("mxfp4-pack-quantized", weights),
        quantised(varied(8, 64), CONFIGS["mxfp4"]),
    )
    state = {"weight": exact.float(), "weight_scale": (given["scales"].float() - 127).exp2()}
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    with torch.compiler.set_stance("force_eager"):  # it would compile its rounding
        tensors = BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)
    assert torch.equal(meaning(tuner.convert_weights(tensors, config)), exact)


def test_transformers_objects_are_read_as_their_json():
    import transformers

    assert scheme_of(transformers.FineGrainedFP8Config()) == scheme_of(CONFIGS["fp8-block"])
    assert scheme_of(transformers.AwqConfig(group_size=64)) == scheme_of(CONFIGS["awq"])
    assert scheme_of(transformers.GPTQConfig(4, group_size=64, desc_act=True)).act_order
    assert scheme_of(transformers.Mxfp4Config()) == scheme_of(CONFIGS["mxfp4"])


def test_a_zero_point_of_0_is_read_only_where_its_writer_is_known():
    weight = varied(N, K).abs()
    tensors, exact = quantised(weight, CONFIGS["gptq-v1-by-word"])
    assert torch.equal(meaning(tuner.convert_weights(tensors, CONFIGS["gptq-v1-by-word"])), exact)
    with pytest.raises(tuner.TunerError, match=r"qzeros holds 15.*gptq_v2"):
        tuner.convert_weights(tensors, CONFIGS["gptq-v1"])


@pytest.mark.parametrize("writer", ["gptqmodel:7.3.5", "gptqmodel:10.0.0", "gptqmodel"])
def test_a_later_gptqmodel_may_wrap_a_zero_point_without_borrowing(writer):
    config = gptq(sym=False, meta={"quantizer": [writer]})
    tensors, exact = quantised(varied(N, K), CONFIGS["gptq-v1"])
    assert torch.equal(meaning(tuner.convert_weights(tensors, config)), exact)
    tensors["qzeros"] = tensors["qzeros"] & ~0xF0 | 0x6F  # 0 and 7, which by word would be 0 and 8
    with pytest.raises(tuner.TunerError, match="qzeros holds 15"):
        tuner.convert_weights(tensors, config)


def test_symmetric_gptq_is_read_whichever_format_it_claims():
    tensors, exact = quantised(varied(N, K), CONFIGS["gptq"])
    assert torch.equal(meaning(tuner.convert_weights(tensors, gptq(checkpoint_format="gptq_v2"))), exact)


def test_scales_become_the_activations_type():
    tensors, exact = quantised(varied(N, K, torch.float16), CONFIGS["awq"])
    assert tuner.convert_weights(tensors, CONFIGS["awq"]).scales.dtype == torch.float16
    weights = tuner.convert_weights(tensors, CONFIGS["awq"], torch.bfloat16)
    assert weights.scales.dtype == weights.zeros.dtype == torch.bfloat16
    torch.testing.assert_close(meaning(weights), exact, rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("float16", 127 - 23, 127 + 13), ("bfloat16", 0, 127 + 125)]
)
def test_mxfp4_is_exact_or_refused(dtype, least, most):
    def converted(exponent, codes=0x71):
        blocks, scales = (
            torch.full(*each, dtype=torch.uint8) for each in (((1, 1, 16), codes), ((1, 1), exponent))
        )
        return meaning(tuner.convert_weights({"blocks": blocks, "scales": scales}, CONFIGS["mxfp4"], dtype))

    for exponent in (least, most):
        assert converted(exponent)[0, :2].tolist() == [each * 2.0 ** (exponent - 127) for each in (0.5, 6)]
    for exponent in {max(least - 1, 0), most + 1, 255} - {least}:
        with pytest.raises(tuner.TunerError, match=f"scales .*{dtype}"):
            converted(exponent)
    assert not converted(0, codes=0x80).any()


def test_block_scales_may_be_exponents():
    weight, exponents = (
        torch.ones(1, 256).to(torch.float8_e4m3fn),
        torch.tensor([[126, 130]], dtype=torch.uint8),
    )
    tensors = {"weight": weight, "weight_scale_inv": exponents.view(torch.float8_e8m0fnu)}
    assert tuner.convert_weights(tensors, CONFIGS["fp8-block"]).scales.tolist() == [[0.5, 8]]


INT8 = {"num_bits": 8, "strategy": "channel"}
BLOCKS = {"strategy": "block", "block_structure": [64, 64]}
REFUSED_SETTINGS = {
    "is a mapping": "awq",
    "quant_method is missing": {"bits": 4},
    "quant_method is 'bitsandbytes'": {"quant_method": "bitsandbytes"},
    "version is 'gemv'": CONFIGS["awq"] | {"version": "GEMV"},
    "backend is 'llm-awq'": CONFIGS["awq"] | {"backend": "llm-awq"},
    "bits is 8": CONFIGS["awq"] | {"bits": 8},
    "bits is 3": gptq(3),
    "group_size is '64'": gptq(group_size="64"),
    "checkpoint_format is 'marlin'": gptq(checkpoint_format="marlin"),
    "is_marlin_format": gptq(is_marlin_format=True),
    "rotation": gptq(rotation="hadamard"),
    "pack_dtype": gptq(pack_dtype="int16"),
    "dynamic": gptq(dynamic={"+:.*mlp": {"bits": 8}}),
    "are ambiguous": gptq(sym=False, format="gptq", checkpoint_format="gptq_v2"),
    "weight_block_size": CONFIGS["fp8"] | {"weight_block_size": [1, 32]},
    "fmt is 'e5m2'": CONFIGS["fp8"] | {"fmt": "e5m2"},
    "weight_scale_semantics": CONFIGS["fp8"] | {"weight_scale_semantics": "inverse"},
    "activation_scale_ub": {"quant_method": "fbgemm_fp8"},
    "block_structure": float8(BLOCKS, {"group_size": 128}),
    "transform_config": CONFIGS["int4"] | {"transform_config": {"config_groups": {"u": {}}}},
    "sparsity_config": CONFIGS["int4"] | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "format is 'nvfp4": CONFIGS["int4"] | {"format": "nvfp4-pack-quantized"},
    "config_groups": CONFIGS["int4"] | {"config_groups": {}},
    "num_bits is 2": integers(2),
    "weights.num_bits is 4": compressed("pack-quantized", {"num_bits": 4}, INT8),
    "activations are int8": compressed("int-quantized", INT8, {"num_bits": 8, "strategy": "token"}),
    "input_activations is missing": compressed("float-quantized", INT8 | {"type": "float"}),
}


@pytest.mark.parametrize(("cause", "config"), REFUSED_SETTINGS.items(), ids=REFUSED_SETTINGS)
def test_other_variants_are_refused_by_name(cause, config):
    with pytest.raises(tuner.TunerError, match=cause):
        tuner.convert_weights({}, config)


@pytest.mark.parametrize(
    ("made", "claimed", "changes", "cause"),
    [
        ("awq", CONFIGS["gptq"], {}, "scales must be"),
        ("gptq-8", CONFIGS["gptq"], {}, "scales must be"),
        ("gptq", gptq(group_size=128), {}, "scales must be"),
        ("gptq", gptq(group_size=96), {}, "group_size must be a power of two"),
        ("gptq-act-order", CONFIGS["gptq"], {}, "g_idx is not in order"),
        ("gptq-v2", CONFIGS["gptq"], {}, "said to be symmetric"),
        ("gptq", None, {"qzeros": torch.full((6, N // 8), 0x78787878).int()}, "said to be symmetric"),
        ("gptq", None, {"input_scale": torch.rand(K)}, "does not know what 'input_scale'"),
        ("int4-zeros", CONFIGS["int4"], {}, "said to be symmetric"),
        ("int4", CONFIGS["int4-zeros"], {}, "weight_zero_point is missing"),
        ("int4", CONFIGS["int4-act-order"], {}, "weight_g_idx is missing"),
        ("fp8-block", CONFIGS["fp8"], {}, "weight_scale must be"),
        ("gptq-act-order", None, {"g_idx": torch.zeros(K, dtype=torch.int32)}, "each group 64 weights"),
        ("int4", None, {"weight_shape": torch.tensor([N, K - 1])}, "weight_shape is not"),
        ("int4", None, {"weight_global_scale": torch.ones(1)}, "does not know what 'weight_global_scale'"),
        ("awq", None, {"scales": torch.full((6, N), torch.nan)}, "scales is not finite"),
        ("awq", None, {"scales": np.ones((6, N))}, "scales must be a PyTorch tensor"),
        ("awq", None, {"scales": torch.ones(6, N, device="meta")}, "are on cpu and meta"),
        ("fp8", None, {"weight": torch.ones(N, K)}, "weight must be float8_e4m3fn"),
        (
            "fp8-block",
            None,
            {"weight_scale_inv": torch.ones(3, 2)},
            r"of \(2, 3\), and is float32 of \(3, 2\)",
        ),
    ],
)
def test_tensors_that_do_not_fit_their_settings_are_refused(made, claimed, changes, cause):
    tensors = quantised(varied(N, K), CONFIGS[made]).tensors | changes
    with pytest.raises(tuner.TunerError, match=cause):
        tuner.convert_weights(tensors, claimed or CONFIGS[made])


def test_pack_weights_takes_the_bits_of_float4():
    bits, scales = torch.randint(16, (5, 64)), torch.rand(5, 2).bfloat16()
    exact = checkpoints.FLOAT4_VALUES[bits] * scales.double().repeat_interleave(32, 1)
    assert torch.equal(meaning(tuner.pack_weights(bits, scales, dtype="mxfp4")), exact)
    for arguments, cause in (
        ((bits.float(), scales), "bits of each"),
        ((bits, scales, scales), "no zero points"),
    ):
        with pytest.raises(tuner.TunerError, match=cause):
            tuner.pack_weights(*arguments, dtype="mxfp4")
