import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from torch.utils._pytree import tree_leaves

from diffloom.kernels import dispatch, low_precision
from diffloom.kernels.measuring import worst_error
from diffloom.kernels.trials import TRIALS, Operands
from support.fusing import OPERATIONS, assert_fused_blocks_match_stock
from support.marks import sampled

CPU = torch.device("cpu")
KERNELS = [
    (operation, name)
    for operation, trial in TRIALS.items()
    if not trial.kernels
    for name in dispatch.kernels_of(operation)
    if name.startswith("triton")
]
# The interpreter has no bf16.
in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])


def kernel(operation):
    return dispatch.kernels_of(operation)["triton"]


@in_each_dtype
@pytest.mark.parametrize(("operation", "name"), KERNELS)
def test_a_kernel_is_as_exact_as_its_reference(operation, name, dtype):
    trial, kernels = TRIALS[operation], dispatch.kernels_of(operation)
    for case in trial.cases(Operands(CPU, dtype, tokens=18, width=384)):
        truth = trial.truth(kernels["torch"], case)
        bound = max(1.2 * worst_error(trial.values_of(kernels["torch"](*case)), truth), 1e-6)
        assert worst_error(trial.values_of(kernels[name](*case)), truth) <= bound
        forms = [[(each.shape, each.dtype) for each in tree_leaves(kernels[one](*case))] for one in (name, "torch")]
        assert forms[0] == forms[1]


def test_a_norm_takes_a_slice_of_tokens_and_a_modulation_for_each():
    states, (scale, shift) = torch.randn(2, 9, 40)[:, 4:], torch.randn(2, 2, 5, 40)
    expected = F.layer_norm(states, [40], eps=1e-3) * (1 + scale) + shift
    torch.testing.assert_close(kernel("normalize")(states, None, scale, shift, None, None, 1e-3, True), expected)


def test_rotating_is_diffusers_with_fewer_key_heads_and_a_table_for_each_batch_entry():
    query, key, weights = torch.randn(2, 7, 6, 12), torch.randn(2, 7, 3, 12), torch.randn(2, 12)
    angles = torch.randn(2, 7, 6)
    found = kernel("normalize_and_rotate")(
        [query], [key], [], [weights[0]], [weights[1]], angles.cos(), angles.sin(), 0.1
    )
    for row, own in enumerate(angles.repeat_interleave(2, -1)):
        for ours, states, weight in zip(found, (query, key), weights, strict=True):
            normalized = F.rms_norm(states[row : row + 1], [12], weight, 0.1)
            torch.testing.assert_close(
                ours[row], apply_rotary_emb(normalized, (own.cos(), own.sin()), sequence_dim=1)[0]
            )


@pytest.mark.parametrize("name", ["triton", "triton_large"])
def test_an_integer_matmul_is_exact_over_several_bands_of_ragged_tiles(name):
    codes, weight = (torch.randint(-127, 128, (rows, 80), dtype=torch.int8) for rows in (1200, 272))
    found = dispatch.kernels_of("int8_matmul")[name](
        codes, torch.ones(1200, 1), weight, torch.ones(272), None, torch.float32
    )
    assert found.equal((codes.double() @ weight.double().T).float())


@pytest.mark.parametrize("kind", [*low_precision.CODES, *low_precision.BLOCKS])
@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")  # The interpreter meets the NaN.
def test_quantizing_rows_that_are_long_zero_or_not_a_number(kind):
    rows = torch.randn(131, 2048 + 128)
    rows[0], rows[1, 2100] = 0, torch.nan
    operands = (rows, None, None) if kind in low_precision.CODES else (rows,)
    trial = TRIALS[f"{kind}_quantize"]
    expected, found = (trial.values_of(each(*operands)) for each in dispatch.kernels_of(f"{kind}_quantize").values())
    assert not found[0].any()
    assert not found[1].isfinite().all()
    assert worst_error(found[2:], rows[2:]) < 1.1 * worst_error(expected[2:], rows[2:])


@sampled("flux", among=tuple(OPERATIONS))
def test_images_match_stock(family, tiny):
    """The interpreter takes its time for each token."""
    short = {} if family.startswith("sd") else {"max_sequence_length": 8}
    assert_fused_blocks_match_stock(family, tiny(family), "triton", steps=2, size=(16, 16), **short)
