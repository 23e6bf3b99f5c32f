import pytest
from qat_models import Gated, check, prepare, train

from harness import Compiler, needs_torch

pytestmark = [needs_torch(2, 1, "QAT is not patched"), pytest.mark.filterwarnings("ignore")]


def test_model_with_compiled_parts_is_prepared_like_a_plain_one():
    def scenario(compile):
        model = Gated()
        model.body = body = compile(model.body)
        if isinstance(compile, Compiler):
            model.head.compile(backend="eager")
        prepared = prepare(compile(model))
        assert model.body is body
        return train(prepared, prepared)

    assert not check(scenario)
