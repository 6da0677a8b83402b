import inspect

import pytest

from gpudrop.backend.base import implementation
from gpudrop.backend.table import TABLE


@pytest.mark.parametrize("op", TABLE.values(), ids=list(TABLE))
def test_one_name_finds_an_op_on_both_backends(op):
    assert tuple(inspect.signature(implementation("cpu", op)).parameters) == op.parameters
    assert tuple(inspect.signature(implementation("cuda", op)).parameters) == ("gpu", *op.parameters)
    assert {*op.writes, *op.updates} <= {*op.parameters}
