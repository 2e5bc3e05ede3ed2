"""The rewritten graphs run eagerly here. tests/graphs/test_libraries.py compiles one."""

import pytest
import torch
import torch._inductor.inductor_prims  # defines the fused multiply-add
from torch.fx.experimental.proxy_tensor import make_fx

from voltrl.graphs import rewriting


def rewritten(function, rewrite, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    rewrite(module.graph)
    module.recompile()
    return module(*inputs), module.code


def test_tanh_has_a_small_relative_error_and_keeps_its_limits():
    sizes = torch.cat([torch.logspace(-30, 3, 5000), torch.linspace(0, 10, 50_000), torch.tensor([torch.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    result, code = rewritten(torch.tanh, rewriting.approximate_tanh, x)
    assert "tanh" not in code
    torch.testing.assert_close(result.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert result[:-1].abs().max() == 1


@pytest.mark.parametrize("sides", [(9, 3, 7), (9, 1, 7), (2, 9, 7), (9, 7, 3), (9, 7, 1), (1, 1, 1), (1, 4, 2)])
def test_a_thin_product_keeps_its_value(sides):
    (rows, inner, columns), generator = sides, torch.Generator().manual_seed(0)
    shapes = (columns,), (rows, inner), (columns, inner)
    bias, left, weight = (torch.randn(shape, generator=generator) for shape in shapes)
    result, code = rewritten(torch.nn.functional.linear, rewriting.spell_out_thin_products, left, weight, bias)
    assert "addmm" not in code
    torch.testing.assert_close(result, left @ weight.T + bias)
