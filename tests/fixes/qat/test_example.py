import re

import pytest

from harness import ROOT, run_python


@pytest.mark.slow
def test_resnet18_trains_with_eagers_losses():
    pytest.importorskip("torchvision")
    options = ["--backend", "aot_eager", "--steps", 2, "--size", 32]
    result = run_python(ROOT / "examples" / "qat_resnet18.py", *options)
    assert result.returncode == 0, result.stderr
    (loss, eager), _ = re.findall(r"loss (\S+), eager (\S+)", result.stdout)
    assert float(loss) == pytest.approx(float(eager), rel=1e-4)
    assert "int8 model predicts" in result.stdout
