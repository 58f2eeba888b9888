import pytest
import torch

from afdserve.vllm_plugin.seeded import POOL_SIZE, Pool


@pytest.fixture(scope="module")
def pool():
    return Pool()


def filled(pool, name, *shape, dtype=torch.bfloat16, device="cpu"):
    target = torch.full(shape, torch.nan, device=device).to(dtype)
    pool.fill(name, target)
    return target.cpu().float()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 0.03), (torch.float8_e4m3fn, 1)])
def test_weights_depend_on_the_name_alone(pool, device, dtype, spread):
    first = filled(pool, "w.0", 200, 100, dtype=dtype)
    assert torch.equal(first, filled(Pool(), "w.0", 200, 100, dtype=dtype, device=device))
    assert first.std().item() == pytest.approx(spread, rel=0.05)
    other = filled(pool, "w.1", 200, 100, dtype=dtype)
    assert torch.cosine_similarity(first.view(-1), other.view(-1), dim=0).abs() < 0.05


def test_a_matrix_larger_than_the_pool_repeats_no_row(pool):
    rows = filled(pool, "embed", POOL_SIZE // 2048 + 500, 2048)
    assert rows.isfinite().all()
    assert len(rows[:, :8].unique(dim=0)) == len(rows)
