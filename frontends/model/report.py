"""What ``quantize`` measured."""

from typing import NamedTuple

_PRODUCTS = {"weights_layer": "input", "weights_iter": "recurrent", "weights_projection": "projection"}


class LayerReport(NamedTuple):
    precision: dict[str, str]  # "int8" or "f32", for each weight matrix
    error: float  # of this layer's output


class Report(NamedTuple):
    """Errors are relative L2 distances from the f32 model, over all the samples together."""

    layers: tuple[LayerReport, ...]
    error: float  # of y
    max_error: float
    int8_share: float  # of the multiplications

    def __str__(self) -> str:
        names = [name for name in _PRODUCTS if any(name in layer.precision for layer in self.layers)]
        rows = [["layer", *(_PRODUCTS[name] for name in names), "error"]]
        for position, layer in enumerate(self.layers):
            rows.append([str(position), *(layer.precision.get(name, "-") for name in names), f"{layer.error:.2%}"])
        summary = (
            f"error {self.error:.2%} (at most {self.max_error:.2%}), {self.int8_share:.1%} of multiplications in int8"
        )
        return "\n".join([*("".join(f"{cell:<12}" for cell in row).rstrip() for row in rows), summary])
