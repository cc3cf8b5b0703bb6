"""The releases of ONNX Runtime that rnnl works with."""

from rnnl.base.errors import Unimplemented

OLDEST_MINOR = 20


def minor_version() -> int:
    import onnxruntime  # only here, as its import may be what starts that of ``enabling``

    major, minor, *_ = f"{onnxruntime.__version__}.".split(".")
    if major != "1" or not minor.isdecimal() or int(minor) < OLDEST_MINOR:
        raise Unimplemented(
            f"InferenceSession needs ONNX Runtime 1.{OLDEST_MINOR} or a later 1.x, not {onnxruntime.__version__}: "
            "pip install 'rnnl[onnxruntime]'"
        )
    return int(minor)
