"""Each way of fitting lowers the error that it is meant to lower."""

import pytest
import torch

import bitlathe as bl
from bitlathe.fit.inputs import Inputs
from bitlathe.formats.catalog import NUMBERS
from bitlathe.formats.scheme import weight_format

S = bl.Scheme


def decoded(weight):
    return weight._layout.unpack(weight._buffer).values()


def fitted(floats, scheme):
    return decoded(bl.QWeight.from_float(floats, scheme))


def error(floats, scheme):
    return float((fitted(floats, scheme).double() - floats).norm() / floats.double().norm())


def heavy_tailed(*shape):
    return torch.distributions.StudentT(4.0).sample(shape)


@pytest.mark.parametrize(("bits", "share"), [(1, 0.45), (2, 0.82), (3, 0.92), (4, 0.94), (6, 0.97)])
def test_least_squares_beats_spanning_the_range(bits, share):
    floats = torch.randn(64, 256)
    groups = floats.view(-1, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    spanned = ((groups - low) / step).round() * step + low
    assert error(floats, f"uint{bits}") < share * (spanned - groups).norm() / floats.norm()


@pytest.mark.parametrize(
    ("name", "best_known"), [("int2", 0.345), ("int3", 0.194), ("int4", 0.108)]
)
def test_long_groups_reach_the_best_even_grid_for_a_normal_distribution(name, best_known):
    assert error(torch.randn(16, 4096), S(name, group_size="row")) < 1.03 * best_known


@pytest.mark.parametrize(
    "name", ["fp4", "nf4", "fp6", "ufp5", "fp8", "float8_e5m2fnuz", "uint4", "bf16"]
)
@pytest.mark.parametrize("size", ["row", "tensor"])
def test_weights_on_the_grid_come_back_exactly(name, size):
    ladder = torch.from_numpy(NUMBERS[S(name).weights].ladder)[None]
    assert torch.equal(fitted(ladder, S(name, group_size=size)), ladder)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_halves_hold_a_half_weight_exactly(name, dtype):
    floats = (torch.randn(8, 50) * 0.02).to(dtype)
    assert torch.equal(fitted(floats, name), floats.float())


@pytest.mark.parametrize(
    "scheme",
    [
        "int4",
        "int8",
        "nf4",
        "fp8",
        "ufp4",
        "fp16",
        S("int4", offset=False),
        S("uint4", codebook=True),
        S("int4", svd_rank=2, hadamard=True),
    ],
    ids=str,
)
def test_awkward_weights(scheme):
    assert not fitted(torch.zeros(3, 40), scheme).any()
    assert error(torch.full((3, 40), -0.37), scheme) < 0.005
    assert error(torch.randn(1, 1), scheme) < 0.005
    assert error(1000 + torch.randn(4, 64), scheme) < 0.003
    usual = error(floats := torch.randn(8, 70), scheme)
    for size in (2.0**-60, 2.0**100):
        assert error(floats * size, scheme) == pytest.approx(usual, rel=0.05)


def test_a_short_last_group_has_its_own_scale():
    floats = torch.randn(4, 70)
    floats[:, 64:] *= 1e-3
    tail = (fitted(floats, "int4") - floats)[:, 64:]
    assert tail.norm() < 0.1 * floats[:, 64:].norm()


@pytest.mark.parametrize(("bits", "share"), [(2, 0.97), (4, 0.8), (6, 0.85), (8, 0.85)])
def test_a_codebook_follows_heavy_tails(bits, share):
    floats, plain = heavy_tailed(64, 1024), {"weights": f"uint{bits}", "group_size": "row"}
    assert error(floats, S(**plain, codebook=True)) < share * error(floats, S(**plain))


def test_a_codebook_finds_clusters():
    floats = torch.tensor([-1.0, -0.1, 0.05, 2.0])[torch.randint(4, (16, 256))]
    assert error(floats, S("uint2", group_size="row", codebook=True)) < 0.002


def test_a_low_rank_term_takes_out_strong_directions_and_draws_no_random_numbers():
    floats = torch.randn(80, 4) @ torch.randn(4, 96) + 0.1 * torch.randn(80, 96)
    state = torch.get_rng_state()
    assert error(floats, S("int4", svd_rank=4)) < 0.07 * error(floats, "int4")
    assert torch.equal(state, torch.get_rng_state())


def test_rotation_tames_outliers_in_weights_and_in_activations():
    floats, x = torch.randn(32, 256), torch.randn(16, 256)
    x[:, 5] *= 60

    def output_error(scheme):
        with bl.limit_isa("reference"):
            return (bl.ops.linear(x, bl.QWeight.from_float(floats, scheme)) - x @ floats.T).norm()

    assert output_error(S(matmul="int8", hadamard=True)) < 0.5 * output_error(S(matmul="int8"))
    floats[:, 9] *= 30
    assert error(floats, S("int4", group_size="row", hadamard=True)) < 0.6 * error(
        floats, S("int4", group_size="row")
    )


@pytest.mark.parametrize(
    "scheme",
    [
        S("int4"),
        S("int8"),
        S("nf4", group_size=40),
        S("uint3", codebook=True),
        S("fp4", hadamard=True, svd_rank=4),
        S("int4", group_size="tensor"),
    ],
    ids=str,
)
def test_calibration_lowers_the_error_on_new_inputs_of_the_same_kind(scheme):
    floats = torch.randn(48, 160)
    mixing = torch.randn(160, 160) * torch.logspace(0, -2, 160)[:, None]
    seen, unseen = (torch.randn(2, 600, 160) @ mixing).unbind()
    seen[:, 3] = 0
    inputs = Inputs(weight_format(scheme, floats.shape).rotation)
    inputs.add(seen)
    plain, calibrated = fitted(floats, scheme), decoded(bl.QWeight._fit(floats, scheme, [inputs]))
    unseen[:, 3] = 0
    assert (unseen @ (calibrated - floats).T).norm() < 0.6 * (unseen @ (plain - floats).T).norm()


@pytest.mark.parametrize("scheme", [S("int3"), S("int4", group_size=24), S("nf4")], ids=str)
def test_tuning_the_scales_helps_and_harms_no_row(scheme, monkeypatch):
    floats, inputs = torch.randn(32, 256), Inputs(None)
    floats[0] = 0
    inputs.add(torch.randn(2000, 256) @ torch.randn(256, 256))

    def losses():
        errors = decoded(bl.QWeight._fit(floats, scheme, [inputs])) - floats
        return (errors @ inputs.damped_moments() * errors).sum(1)

    tuned = losses()
    monkeypatch.setattr("bitlathe.fit.weights.tuned_scaling", lambda _, coded, __: coded.scaling)
    untuned = losses()
    assert (tuned <= untuned * 1.0001).all()
    assert tuned.sum() < 0.99 * untuned.sum()


def test_rows_that_are_no_pairs_correct_nothing():
    floats, inputs = torch.randn(8, 64), Inputs(None)
    inputs.add(*torch.randn(2, 100, 64))
    assert torch.equal(inputs.corrected(floats, inputs.damped_moments()), floats)
