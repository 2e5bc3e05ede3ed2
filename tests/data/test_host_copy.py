import numpy as np
import pytest
import torch

from voltrl.core.record import host_copy


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0, 3), (5, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_copy_keeps_the_values_shape_and_type_after_its_tensor_changes(shape, dtype):
    tensor = torch.full(shape, 7 / 3).to(dtype)
    expected = np.array(tensor.tolist(), np.float32 if dtype.is_floating_point else tensor.numpy().dtype).reshape(shape)
    copy = host_copy(tensor)
    tensor.zero_()
    np.testing.assert_array_equal(copy, expected, strict=True)
