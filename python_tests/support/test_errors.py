import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Compile with --float fp32.", 'Compile with float="fp32".'),
        ("Use larger --max-shapes, or --arch sm_90.", 'Use larger max_shapes=, or arch="sm_90".'),
        ("Set it with --shapes 'x:1x8'.", 'Set it with shapes="x:1x8".'),
        ("Give --rpc HOST:PORT and --rpc-key KEY.", "Give rpc= and rpc_key=."),
        ("Give --samples IN.npz. A few do.", "Give samples=. A few do."),
        ("Run `tvm-int8cuda compile --arch sm_90`.", "Run `tvm-int8cuda compile --arch sm_90`."),
        ("Run: pip install --upgrade x", "Run: pip install --upgrade x"),
    ],
)
def test_python_reads_options_as_keywords(written, read):
    assert str(Int8CudaError(written)) == read


def test_one_error_names_a_flag_on_the_command_line_and_a_keyword_in_python(tmp_path, capsys):
    onnx.save(encoder(layers=1)[0], tmp_path / "m.onnx")
    assert main(["inspect", str(tmp_path / "m.onnx")]) == 1
    assert "upper limits with --max-shapes" in capsys.readouterr().err
    with pytest.raises(Int8CudaError, match="upper limits with max_shapes="):
        tvm_int8cuda.inspect(tmp_path / "m.onnx")
